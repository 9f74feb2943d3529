"""What the tasks that choose among all items share. Items are numbered from 0, and a logit is a dot product.

- `softmax`: the loss of query vectors against all items, or against shared negatives that stand in for them.
- `search`: exact ranks and exact top-k over all ranks' items, in bounded memory.
- `recommender`, `offered`, `approximate`: `predict`, with lists of allowed and excluded items, and through an index.
- `popularity`: the baseline that offers the most popular items.
- `vocabulary`: the items in the user's own ids.
- `drafting`, `export`: what their `init` and their export graphs share.
- `metrics`: hit rate, MRR, NDCG, recall and coverage, and the comparison of two models by them.
"""
