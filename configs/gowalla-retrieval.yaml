# Two towers for a log with the columns user and item. Set data.train.
# Chosen on the held-out part of Gowalla's training check-ins.
task: retrieval
data:
  valid: random:3%  # these pairs are not trained on, but the finished model counts them as seen
model: {name: two_tower, dim: 384, negatives: 16384, popular_negatives: 0.25, scale: 13, popularity: 0.4}
embeddings:
  optimizer: {name: rowwise_adagrad, lr: 0.06}
schedule: {decay_epochs: 60, power: 1}  # change it together with train.epochs
train: {batch_size: 2048, epochs: 60, precision: bf16}  # a row of a batch is a user; use fp32 on a CPU without bf16
eval: {each_epoch: false}
checkpoint: {every_epochs: null}
