task: session
data: {valid: leave-one-out}
features: {max_length: 100, events: {min_item_clicks: 1}, exclude_seen: true, evaluate_on: last, k: 10}
model: {name: sasrec, dim: 128, layers: 2, negatives: 512, scale: 12, dropout: 0.2, layer_dropout: 0.1, item_optimizer: {name: adam, lr: 0.005}}
optimizer: {name: adam, lr: 0.003}
schedule: {warmup_steps: 50, decay_epochs: 6, power: 1}
train: {batch_size: 32, epochs: 6}
eval: {metric: ndcg@10, each_epoch: false}
