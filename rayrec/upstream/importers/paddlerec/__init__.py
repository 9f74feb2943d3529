"""The importer of PaddleRec 1.8's YAML, for its SR-GNN and its Criteo DNN."""
