# Wide & Deep for tens of thousands of raw Criteo rows. Set data.train and data.valid.
# Chosen by cross-validation on consecutive parts of 27,000 training rows. So few support one weight for each id, but no
# vector: the deep part sees only the counts.
features:
  dense: {columns: I1..I13, scale: log, flag_missing: true}
  fields:
    ids: {columns: C1..C26, ids: vocabulary}
    counts: {columns: I1..I13, ids: buckets, quantiles: 6}
model: {name: wide_deep, mlp: [64]}
embeddings:
  dim: 1
  init_range: 0.0012
  optimizer: {name: adagrad, lr: 0.11, eps: 0.014, weight_decay: 0.0006}
optimizer: {name: adam, lr: 0.011, weight_decay: 8.0e-5}
schedule: {decay_epochs: 4, power: 1}  # change it together with train.epochs
train: {batch_size: 256, epochs: 4}
eval: {each_epoch: false, keep: last}
