# HSTU for users with long histories, such as viewers. Set data.train to a log with a user, an item and perhaps a time.
# Chosen on the validation items of MovieLens-1M. It sees only the items' ids.
task: session
data: {valid: leave-one-out}
features:
  max_length: 100
  events: {min_item_clicks: 1}
  exclude_seen: true  # switch it off if users return to items
  evaluate_on: last
  k: 10
model: {name: hstu, dim: 128, layers: 2, scale: 16, dropout: 0.2, layer_dropout: 0.2, negatives: 1024}
optimizer: {name: adam, lr: 0.003}
schedule: {warmup_steps: 50, decay_epochs: 14, power: 1}  # change decay_epochs together with train.epochs
train: {batch_size: 32, epochs: 14}
eval: {metric: ndcg@10, each_epoch: false, at: [0.5]}
