"""Profiles of the features and scores of a model, and the comparison of new rows with them."""
