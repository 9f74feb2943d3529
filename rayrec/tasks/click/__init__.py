"""The click task: predicting whether an impression is clicked."""
