# PaddleRec's Criteo benchmark: its reader's exact ids and dense values, and its DNN.
data: {quotes: false}
features:
  dense:
    columns: I1..I13
    scale: minmax
    min: [0, -3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    max: [20, 600, 100, 50, 64000, 500, 100, 50, 500, 10, 10, 10, 50]
  sparse: {columns: C1..C26, ids: paddlerec, shared: true, rows: 1000001}
model:
  name: dnn
  mlp: [400, 400, 400]
embeddings:
  dim: 10
  init_range: 1
  optimizer: {name: adam, lr: 0.0001}
optimizer: {name: adam, lr: 0.0001}
train: {batch_size: 1000, epochs: 15}
