"""Sequences of tokens: parallel text, plain text to pre-train on, and examples that are ids already."""
