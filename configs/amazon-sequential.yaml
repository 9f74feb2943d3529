task: session
data: {valid: leave-one-out}
features: {max_length: 50, events: {min_item_clicks: 1}, exclude_seen: true, evaluate_on: last, k: 10}
model: {name: sasrec, dim: 128, layers: 1, negatives: 1024, scale: 12, dropout: 0.3, layer_dropout: 0.3, item_optimizer: {name: adam, lr: 0.01}}
optimizer: {name: adam, lr: 0.002}
schedule: {decay_epochs: 8, power: 1}
train: {batch_size: 256, epochs: 8}
eval: {metric: ndcg@10, each_epoch: false}
