# DLRM for tens of thousands of raw Criteo rows. Set data.train and data.valid.
# Chosen by cross-validation within 27,000 training rows. On so little data a second epoch only overfits.
features:
  dense: {columns: I1..I13, scale: log, flag_missing: true}
  sparse: {columns: C1..C26, rows: 20011}
model:
  name: dlrm
  bottom_mlp: [128, 16]
  top_mlp: [256]
embeddings:
  dim: 16
  init_range: 0.008
  optimizer: {name: rowwise_adagrad, lr: 0.15, eps: 0.001, weight_decay: 0.001}
optimizer: {name: adam, lr: 0.003, weight_decay: 0.0001}
schedule: {warmup_steps: 20, decay_steps: 400, power: 1, floor: 0.05}
train: {batch_size: 64, epochs: 1}
