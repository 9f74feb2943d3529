"""Side tables and a hold-out by time on the shared cluster."""

import numpy as np
import pandas as pd
import pytest

import rayrec
from rayrec.cluster.connection import connected
from tests.cluster.conftest import ON_THE_CLUSTER
from tests.helpers import train
from tests.tasks.click.joined_shop import FEATURES, flat_settings, flattened, joined_settings, tables

pytestmark = pytest.mark.ray


def test_two_workers_join_as_pandas_does_and_the_model_scores_a_dataset_of_keys(cluster, tmp_path):
    import ray.data

    rows, users, items = tables()
    shop = rows.assign(at=pd.Timestamp("2024-03-01") + pd.to_timedelta(rows.hour, "h")), users, items
    features = FEATURES | {"time": "at"}
    more = {"data.valid": "last:6h", "cache.use": False}
    on_ray = {"cluster.workers": 2, "run.dir": str(tmp_path / "joined")}
    settings = joined_settings(tmp_path, *shop, features) | more | ON_THE_CLUSTER
    joined = rayrec.train(settings, on_ray, address=cluster.address)
    flat = train(flat_settings(tmp_path, *shop, features) | more, run__dir=str(tmp_path / "flat"))
    assert (joined["workers"], joined["digest"]) == (2, flat["digest"])

    expected = rayrec.load(tmp_path / "flat").predict(flattened(*shop))["score"].to_numpy()
    with connected(cluster.address):
        scored = rayrec.load(tmp_path / "joined", "cpu").predict(ray.data.from_pandas(rows)).to_pandas()
    np.testing.assert_allclose(scored["score"].to_numpy(float), expected, atol=1e-4)
