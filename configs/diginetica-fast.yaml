# Causal attention with a sampled softmax. Set data.train to an event log or to files of sessions.
# Chosen on the last 10% of Diginetica's training sessions.
task: session
data:
  valid: last:7d  # of an event log; files of sessions have no times, and all of them train
model: {name: causal_attention, dim: 128, negatives: 4096, popular_negatives: 0, scale: 13, dropout: 0.25}
optimizer: {name: adam, lr: 0.008}
schedule: {decay_epochs: 9, power: 1}  # change it together with train.epochs
train: {batch_size: 512, epochs: 9}
