"""The readers of file formats. `base.py` has their contract, and `registry.py` their names."""
