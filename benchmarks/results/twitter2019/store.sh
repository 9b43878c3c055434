kgmsa preprocess --dataset twitter2019 --raw corpora/twitter2019 --encoder sentence-transformers/all-MiniLM-L6-v2 --out stores/twitter2019
