# OneFlow's shape and schedule for Criteo Terabyte, meant for 8 GPUs: add cluster.workers=8.
features:
  dense: {columns: I1..I13, scale: log}
  sparse: {columns: C1..C26, ids: dynamic}
model:
  name: dlrm
  bottom_mlp: [512, 256, 128]
  top_mlp: [1024, 1024, 512, 256]
  interaction: dot
embeddings:
  dim: 128
  max_rows: 200000000  # about 95 GiB, as OneFlow's 40 million ids a field come to
  optimizer: {name: sgd, lr: 24}
optimizer: {name: sgd, lr: 24}
schedule: {warmup_steps: 2750, decay_start: 49315, decay_steps: 27772, power: 2}
data: {block_mb: 256}
train: {batch_size: 55296, max_steps: 75000}
eval: {batch_size: 55296, every: 10000}
