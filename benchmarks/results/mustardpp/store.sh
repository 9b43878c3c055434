kgmsa preprocess --dataset table --raw corpora/mustardpp/table.csv --encoder sentence-transformers/all-MiniLM-L6-v2 --out stores/mustardpp
