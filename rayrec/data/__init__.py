"""From files to batches: formats, features, and the order of an epoch."""
