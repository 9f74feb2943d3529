"""What a run stores: checkpoints, models and the run folder that holds them."""
