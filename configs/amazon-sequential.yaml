# SASRec for users with short histories, such as shoppers. Set data.train to a log with a user, an item and a time.
# Chosen on the validation items of Amazon Beauty and Sports. It sees only the items' ids, unless you also set
# data.joins and features.item_features. A table of brands or categories makes it better.
task: session
data: {valid: leave-one-out}
features:
  max_length: 50
  events: {min_item_clicks: 1}
  exclude_seen: true  # switch it off if users return to items
  evaluate_on: last
  k: 10
model:
  name: sasrec
  dim: 256
  layers: 1
  dropout: 0.4
  layer_dropout: 0.5
  look_ahead: 0.3
  negatives: 1024
  item_optimizer: {name: adam, lr: 0.01}
optimizer: {name: adam, lr: 0.002}
schedule: {decay_epochs: 16, power: 1}  # change it together with train.epochs
train: {batch_size: 256, epochs: 16}
eval: {metric: ndcg@10, each_epoch: false, at: [0.5]}
