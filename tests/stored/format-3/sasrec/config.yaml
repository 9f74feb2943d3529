task: session
seed: 0
code: []
data:
  format: null
  separator: null
  header: null
  columns: null
  optional_columns: []
  quotes: true
  escape: auto
  pad_short_rows: false
  join_sequences: false
  train: ['synthetic:40']
  valid: null
  test: null
  where: null
  sample: 1.0
  keep_negatives: 1.0
  sources: {}
  main: null
  joins: {}
  max_bad_rows: 0
  shuffle: true
  order: even
  overlap: exclude
  held_back: null
  block_mb: 32.0
features:
  spelling: canonical
  padding: auto
  layout: auto
  items: items
  events: {session: null, item: null, time: null, time_format: null, order: null, type: null, finest_time: true, min_item_clicks: 5,
    min_session_clicks: 2}
  max_length: 70
  time_gaps: false
  event_types: []
  item_features: []
  exclude_seen: true
  evaluate_on: every
  max_items: null
  k: [20]
model:
  name: sasrec
  negatives: 16
  popular_negatives: 0.5
  dim: 4
  look_ahead: 0.0
  item_storage: table
  item_optimizer:
    name: adam
    lr: 0.02
    weight_decay: 0.0
    eps: 1.0e-08
    betas: [0.9, 0.999]
  heads: 1
  scale: 12.0
  dropout: 0.0
  init_std: 0.02
  layers: 1
  layer_dropout: 0.0
  feed_forward: null
embeddings:
  dim: 16
  init_range: 0.05
  optimizer:
    name: rowwise_adagrad
    lr: 0.02
    weight_decay: 0.0
    eps: 1.0e-08
    betas: [0.9, 0.999]
  placement: device
  disk_dir: null
  cache_rows: null
  replicate_below: 0
  min_count: 1
  max_rows: null
optimizer:
  name: adam
  lr: 0.001
  weight_decay: 0.0
  eps: 1.0e-08
  betas: [0.9, 0.999]
schedule: {warmup_steps: 0, decay: polynomial, decay_start: 0, decay_steps: null, decay_epochs: null, power: 2.0, cycle: false,
  factor: 0.1, floor: 0.0}
train:
  batch_size: 4
  epochs: null
  max_steps: 4
  init_from: null
  init_optimizers: false
  accumulate: 1
  clip_norm: null
  clip_each: false
  precision: auto
  output_precision: fp32
  loss_scale: {initial: 65536.0, dynamic: true, factor: 2.0, window: 2000}
  compile: false
  kernels: auto
  log_every: 100
eval:
  every: null
  at: []
  each_epoch: true
  batch_size: 4096
  max_batches: null
  metric: null
  weighted: true
  patience: null
  keep: best
checkpoint: {every: null, every_epochs: 1, every_minutes: 10.0, after_eval: false, at_start: false, keep: 2}
cache: {use: auto, dir: null, max_gb: 20.0}
cluster:
  workers: 1
  device: auto
  gpus_per_worker: 1.0
  gpu_type: null
  cpus_per_worker: null
  resources_per_worker: {}
  threads: null
  readers: null
  autoscaling: auto
  max_failures: 3
run:
  dir: /tmp/format-3
  tensorboard: false
  mlflow: null
  mlflow_experiment: rayrec
  accept_code: []
