# DIN without a history, on the files of movielens.py. Set data.train and data.valid.
features:
  label: rating>=4
  group: user
  fields:
    user: {ids: vocabulary}
    movie: {ids: vocabulary, min_count: 2}
model: {name: din, mlp: [64, 32]}
embeddings: {dim: 16, init_range: 0.02, optimizer: {lr: 0.05}}
optimizer: {lr: 0.002}
train: {batch_size: 256, epochs: 2}
eval: {every: 100}
