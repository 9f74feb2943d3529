"""Training: `launch` starts a run, `loop` is what every worker runs, and `step` is one update of the weights."""
