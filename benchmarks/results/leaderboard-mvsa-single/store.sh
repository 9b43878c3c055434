kgmsa preprocess --dataset mvsa_single --raw corpora/mvsa_single --encoder sentence-transformers/all-MiniLM-L6-v2 --out stores/mvsa-single-siglip
