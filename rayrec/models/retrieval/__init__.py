"""Retrieval models. The embedding tables are outside a model, which gets their rows."""
