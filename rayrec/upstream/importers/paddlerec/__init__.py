"""The YAML of PaddleRec 1.8, for its SR-GNN and its Criteo DNN."""
