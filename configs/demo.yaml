# DLRM on generated clicks with a planted signal. Needs no files.
data:
  train: synthetic:400000
  valid: synthetic:50000:1
features:
  sparse: {rows: 20011}
optimizer: {lr: 0.003}
embeddings:
  optimizer: {lr: 0.05}
train: {batch_size: 1024}
