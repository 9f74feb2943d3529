# The DLRM paper's shape for the Kaggle log. Set data.train and data.valid.
extends: criteo-light
model:
  bottom_mlp: [512, 256, 64, 16]
  top_mlp: [512, 256]
