"""Drafting a click config from a sample of the user's data, for `rayrec init`.

`survey` samples the files, `roles` and `relations` guess what each column is for, `recipe` chooses the validation and
the training, and `draft` writes it all down as commented YAML.
"""
