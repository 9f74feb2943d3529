extends: movielens-din.yaml
features: {label: [rating>=4, rating<=2]}
model: {name: mmoe, expert_mlp: [64], tower_mlp: [32]}
