# A small DLRM for raw Criteo logs. Set data.train and data.valid.
features:
  label: label
  dense: {columns: I1..I13, scale: log}
  sparse:
    columns: C1..C26
    # The distinct ids of each field in the Kaggle log, capped at 1,000,001.
    rows: [1460, 583, 1000001, 1000001, 305, 24, 12517, 633, 3, 93145, 5683, 1000001, 3194,
           27, 14992, 1000001, 10, 5652, 2173, 4, 1000001, 18, 15, 286181, 105, 142572]
model:
  name: dlrm
  bottom_mlp: [64, 16]
  top_mlp: [128, 64]
  interaction: dot
embeddings:
  dim: 16
  optimizer: {name: rowwise_adagrad, lr: 0.02}
optimizer: {name: adam, lr: 0.001}
train: {batch_size: 2048}
