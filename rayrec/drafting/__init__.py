"""From a sample of the data, without training: a first config, and what is wrong with a config."""
