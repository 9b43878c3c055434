kgmsa preprocess --dataset twitter2019 --raw corpora/twitter2019 --encoder sentence-transformers/all-MiniLM-L6-v2 --set cleaning.drop_hashtags=true --out stores/twitter2019-no-hashtags
