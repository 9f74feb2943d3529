# Learning rates and MLP shapes over criteo-sample. Set data.train and data.valid.
extends: criteo-sample
tune:
  trials: 24
  space:
    optimizer.lr: {log_uniform: [0.001, 0.01]}
    embeddings.optimizer.lr: {log_uniform: [0.03, 0.5]}
    # A last layer of embeddings.dim is added to each of these.
    model.bottom_mlp: {shape: {depth: [1, 2], width: [64, 128, 256], taper: 0.5}}
    model.top_mlp: {choice: [[64], [256], [512], [128, 64], [256, 128]]}
