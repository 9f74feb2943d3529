# MovieLens-1M as clicks: a rating of 4 or 5 is a click, and ratings of 3 are left out. Both side tables are joined.
# Run it in the folder of users.dat and movies.dat, with ratings in the columns user, movie and rating:
#   rayrec train movielens-1m-clicks.yaml data.train=train.csv data.valid=valid.csv data.test=test.csv
data:
  where: rating != 3
  joins:
    users: {path: users.dat, key: user, separator: "::", columns: [user, gender, age, occupation, zip]}
    movies: {path: movies.dat, key: movie, separator: "::", columns: [movie, title, genres]}
features:
  label: rating>=4
  fields:
    ids: {columns: [user, movie, gender, age, occupation], ids: vocabulary}
    genres: {holds: bag, separator: "|", ids: vocabulary}
model: {name: deepfm, mlp: [64], dropout: 0.2}
embeddings:
  dim: 32
  init_range: 0.02
  optimizer: {name: adagrad, lr: 0.2, weight_decay: 2.0e-5}
schedule: {decay_epochs: 5, power: 1}
train: {batch_size: 2048, epochs: 5}
