"""The models by family: plain torch modules, each with the config class that builds it."""
