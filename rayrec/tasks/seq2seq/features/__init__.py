"""Turning parallel text, plain text and token ids into the examples of a Transformer."""
