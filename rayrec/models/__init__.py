"""Plain modules that return logits, one file a model, each with its config class."""
