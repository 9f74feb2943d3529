# %% [markdown]
# # From a Ray Dataset to a compared, exported model
#
# This runs as a script or, cell by cell, as a notebook. It needs `rayrec[onnx]`, makes up its own data, and writes to
# `runs/` and `serving/`. docs/warehouse.md takes the same steps with commands.

# %%
import numpy as np
import pandas as pd
import pyarrow as pa
import ray
from ray.data.expressions import col

import rayrec

# %% [markdown]
# ## The data
# Two side tables are pandas frames. The impressions are a Dataset with a struct, as they might come from
# `ray.data.read_parquet` or from a pipeline of your own. Cheap items and young users get more clicks.

# %%
random = np.random.default_rng(0)
users = pd.DataFrame({"user_id": range(2000), "age": random.integers(18, 80, 2000)})
items = pd.DataFrame(
    {"id": range(5000), "price": random.lognormal(2, 1, 5000), "brand": random.integers(30, size=5000)}
)


def impressions(batch):
    request = batch["id"]
    draws = np.random.default_rng(request[0])
    user, item = draws.integers(len(users), size=len(request)), draws.integers(len(items), size=len(request))
    slot = draws.integers(4, size=len(request))
    logit = 3 - np.log(items["price"].to_numpy()[item]) - users["age"].to_numpy()[user] / 25 - slot / 4
    return pa.table(
        {
            "request_id": request,
            "shown_at": np.datetime64("2026-03-01T00:00:00") + 20 * request,
            "event": np.where(draws.logistic(logit) > 0, "click", "view"),
            "user_id": user,
            "ad": pa.StructArray.from_arrays([item, slot], ["item_id", "slot"]),
        }
    )


events = ray.data.range(34_000, override_num_blocks=4).map_batches(impressions, batch_size=None).materialize()
earlier = events.filter(expr=col("request_id") < 30_000)
latest = events.filter(expr=col("request_id") >= 30_000).materialize()

# %% [markdown]
# ## Train with and without the side tables
# A run executes its Dataset once, and keeps a copy in its folder, from which it can resume.

# %%
plain = {
    "data": {"train": earlier, "valid": "last:1d"},
    "features": {
        "label": "event==click",
        "time": "shown_at",
        "dense": {"columns": []},
        "sparse": {"columns": ["ad.item_id", "ad.slot"]},
    },
    "model": {"name": "dcn_v2", "mlp": [64]},
    "optimizer": {"lr": 0.01},
    "schedule": {"decay_epochs": 1},
    "train": {"batch_size": 128, "epochs": 1},
}
with_side_tables = {
    "data.joins.user": {"path": users, "key": "user_id"},
    "data.joins.item": {"path": items, "key": "ad.item_id", "side_key": "id"},
    "features.dense.columns": ["age", "price"],
    "features.sparse.columns": ["ad.item_id", "ad.slot", "brand"],
}
# `local` trains in this process, which starts at once. Leave it out to train on the cluster's workers.
baseline = rayrec.train(plain, {"run.dir": "runs/plain"}, local=True)["run_dir"]
candidate = rayrec.train(plain, with_side_tables | {"run.dir": "runs/joined"}, local=True)["run_dir"]

# %% [markdown]
# ## Compare on rows that neither model has seen

# %%
comparison = rayrec.compare(baseline, candidate, latest)
auc = comparison["metrics"]["auc"]
print(f"AUC {auc['a']:.3f} without the side tables and {auc['b']:.3f} with them: {comparison['verdict']}")

# %% [markdown]
# ## Score and export
# The model holds its side tables, so the rows need only the keys. The scores are a lazy Dataset.

# %%
model = rayrec.load(candidate)
scores = model.predict(latest, keep=["request_id"])
print(scores.take(3))
print(rayrec.export(model, "serving/model.onnx"))
