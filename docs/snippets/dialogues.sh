kgmsa preprocess --dataset table --raw train=chats-train.csv --raw dev=chats-dev.csv \
    --column dialogue=chat --set reader.context_turns=3 --out stores/chats
