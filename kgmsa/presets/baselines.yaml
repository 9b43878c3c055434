# Each baseline trains with the batch size and epochs that mmkt.yaml sets for the dataset.
# The scores are from KD-MSA's tables 4 and 5, and for twitter2019 from MMKT's table 4.
text: {}
concat: {}
probe:  # an epoch on cached states is cheap
  default:
    settings: {epochs: 20, patience: 8, encoder: {freeze: true}}
hetero-gnn: {}
tfn:
  mosi:
    published: {mae: 0.947, corr: 0.673, acc2_non0: 0.7908, f1_non0: 0.7911}
  mosei:
    published: {mae: 0.572, corr: 0.714, acc2_non0: 0.8189, f1_non0: 0.8174}
lmf:
  mosi:
    published: {mae: 0.950, corr: 0.651, acc2_non0: 0.7918, f1_non0: 0.7915}
  mosei:
    published: {mae: 0.576, corr: 0.717, acc2_non0: 0.8348, f1_non0: 0.8336}
  sims:
    published: {mae: 0.441, corr: 0.576, acc2: 0.7777, f1: 0.7788}
  simsv2:
    published: {mae: 0.367, corr: 0.557, acc2: 0.7418, f1: 0.7388}
mult:
  mosi:
    published: {mae: 0.879, corr: 0.702, acc2_non0: 0.8098, f1_non0: 0.8095}
  mosei:
    published: {mae: 0.559, corr: 0.733, acc2_non0: 0.8463, f1_non0: 0.8452}
misa:
  mosi:
    published: {mae: 0.776, corr: 0.778, acc2_non0: 0.8354, f1_non0: 0.8358}
  mosei:
    published: {mae: 0.557, corr: 0.751, acc2_non0: 0.8467, f1_non0: 0.8466}
mmim:
  mosi:
    published: {mae: 0.744, corr: 0.780, acc2_non0: 0.8430, f1_non0: 0.8423}
  mosei:
    published: {mae: 0.550, corr: 0.761, acc2_non0: 0.8542, f1_non0: 0.8526}
mfm:  # mosei: MMKT's table 3; mosi: the results table in github.com/declare-lab/BBFN
  mosi:
    published: {mae: 0.877, corr: 0.706, acc2_non0: 0.817, f1_non0: 0.816}
  mosei:
    published: {mae: 0.568, corr: 0.717, acc2_non0: 0.844, f1_non0: 0.843}
bbfn:
  mosi:
    published: {mae: 0.796, corr: 0.744, acc2_non0: 0.8247, f1_non0: 0.8244}
  mosei:
    published: {mae: 0.545, corr: 0.760, acc2_non0: 0.8573, f1_non0: 0.8556}
  sims:
    published: {mae: 0.430, corr: 0.564, acc2: 0.7812, f1: 0.7788}
  simsv2:
    published: {mae: 0.300, corr: 0.708, acc2: 0.7853, f1: 0.7841}
cube-mlp:
  mosi:  # The F1 may be a misprint: it equals MMIM's in the adjacent row.
    published: {mae: 0.755, corr: 0.772, acc2_non0: 0.8232, f1_non0: 0.8423}
  mosei:
    published: {mae: 0.537, corr: 0.761, acc2_non0: 0.8523, f1_non0: 0.8504}
  sims:
    published: {mae: 0.419, corr: 0.593, acc2: 0.7768, f1: 0.7759}
  simsv2:
    published: {mae: 0.334, corr: 0.648, acc2: 0.7853, f1: 0.7853}
almt: {}
self-mm:  # mosei, for this and the next two: MMKT's table 3; mosi: github.com/thuiar/MMSA
  mosi:
    published: {mae: 0.708, corr: 0.7963, acc2_non0: 0.8546, f1_non0: 0.8543}
  mosei:
    published: {mae: 0.535, corr: 0.763, acc2_non0: 0.8416, f1_non0: 0.8424}
mag-bert:
  mosei:
    published: {mae: 0.543, corr: 0.755, acc2_non0: 0.8482, f1_non0: 0.8471}
tcmcl:
  mosei:
    published: {mae: 0.541, corr: 0.759, acc2_non0: 0.858, f1_non0: 0.857}
cenet:  # mosi and mosei: the results table in github.com/thuiar/MMSA
  mosi:
    published: {mae: 0.7254, corr: 0.7953, acc2_non0: 0.8521, f1_non0: 0.8522}
  mosei:
    published: {mae: 0.5259, corr: 0.7775, acc2_non0: 0.8638, f1_non0: 0.8632}
  sims:
    published: {mae: 0.471, corr: 0.534, acc2: 0.7790, f1: 0.7753}
  simsv2:
    published: {mae: 0.310, corr: 0.699, acc2: 0.7956, f1: 0.7963}
hfm:
  twitter2019:
    # The authors weight the positives by the class ratio, and select by F1.
    settings: {class_weights: balanced, select_by: f1}
    published: {accuracy: 0.8344, recall: 0.8415, f1: 0.8018}
att-bert:
  twitter2019:
    published: {accuracy: 0.8605, recall: 0.8508, f1: 0.8292}
