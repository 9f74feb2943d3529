"""The sequence-to-sequence Transformer."""
