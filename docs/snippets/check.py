from kgmsa.testing import check_model

check_model("mmkt", {"knowledge": "gated_conv:GatedConv"})
print("GatedConv keeps the contract")
