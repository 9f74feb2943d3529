"""A task is a kind of prediction. Each has a folder with its inputs, loss, metrics, export graph and checks."""
