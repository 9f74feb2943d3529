"""The approximate index of a large catalogue.

- `quantized`: the faiss index itself, which draws up a shortlist of items for a query.
- `effort`: measuring its recall against exact search, and raising its effort until that is enough.
- `stored`: its files beside the model's, and why a model may have none.
- `building`: all of that in order, on a sample of real queries.
"""
