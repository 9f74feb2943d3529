"""The one training loop, with its config, step, schedule and checkpoints."""
