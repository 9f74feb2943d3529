"""Drafting a click config from a sample of the user's data, for `rayrec init`."""
