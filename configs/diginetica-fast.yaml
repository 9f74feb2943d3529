# Causal attention with a sampled softmax. Set data.train to an event log or to files of sessions.
task: session
data:
  valid: last:7d  # of an event log; files of sessions have no times, and all of them train
model: {name: causal_attention, dim: 128, negatives: 4096}
optimizer: {name: adam, lr: 0.004}
schedule: {decay_epochs: 6, power: 1}
train: {batch_size: 512, epochs: 6}
