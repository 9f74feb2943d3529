extends: movielens-plain.yaml
features:
  fields:
    liked: {holds: history, table: movie}
    disliked: {holds: history, table: movie}
