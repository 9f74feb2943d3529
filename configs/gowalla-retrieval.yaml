# Two towers for a log with the columns user and item. Set data.train.
# Chosen on the held-out part of Gowalla's training check-ins.
task: retrieval
data:
  valid: random:3%  # these pairs are not trained on, but the finished model counts them as seen
model: {name: two_tower, dim: 256, negatives: 8192, scale: 9, popularity: 0.5, history_share: 0.4}
embeddings:
  optimizer: {name: rowwise_adagrad, lr: 0.06}
schedule: {decay_epochs: 40, power: 1}  # change it together with train.epochs
train: {batch_size: 2048, epochs: 40, precision: bf16}  # a row of a batch is a user
eval: {each_epoch: false}
checkpoint: {every_epochs: null}
