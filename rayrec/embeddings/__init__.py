"""Embedding tables, their optimizers, and their sharding over ranks."""
