"""Drafting a click config from a sample of the user's data, for `rayrec init`.

`survey` samples the files, `side_tables` joins to that sample, and `targets` finds the labels among its columns.
`roles` guesses what each other column is for, with the help of `names`, `numbers` and `moments`, and `relations` and
`leaks` correct those guesses by comparing columns. `validation` and `recipe` choose the split and the training, and
`draft` writes it all down as commented YAML.
"""
