# SR-GNN with the paper's settings. Set data.train to an event log or to files of sessions.
# The epochs, and the rate's drop after two of them (the paper has three), were chosen on the last 10% of Diginetica's
# training sessions.
task: session
data:
  valid: last:7d  # of an event log; files of sessions have no times, and all of them train
model: {name: srgnn, dim: 100, steps: 1}
optimizer: {name: adam, lr: 0.001, weight_decay: 1.0e-5}
schedule: {decay: step, decay_epochs: 2, factor: 0.1}
train: {batch_size: 100, epochs: 3, log_every: 500}
