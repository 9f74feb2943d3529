import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power

from rayrec.config.loading import load_config, merge
from rayrec.data.preparation import run_here
from rayrec.embeddings.initial_values import initial_values
from rayrec.storage import Location
from rayrec.tasks.retrieval import cooccurrence
from rayrec.tasks.retrieval.cooccurrence import cooccurrence_vectors
from rayrec.tasks.retrieval.known import item_sets
from rayrec.training.launch import run_without_folder
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.verify import TrainBriefly, compare_with_reference
from tests.helpers import train
from tests.tasks.retrieval import library


def lists_of(matrix):
    return item_sets(*matrix.nonzero(), len(matrix))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_the_vectors_are_those_of_dense_algebra():
    matrix = np.random.default_rng(0).random((400, 300)) < 0.04
    scaled = matrix / np.sqrt(matrix.sum(1, keepdims=True).clip(min=1) * matrix.sum(0))
    expected = initial_values(3, 0, np.arange(300), 80, 1.0).astype(np.float64)
    for _ in range(2):
        expected = unit(scaled.T @ scaled @ expected)
        expected = expected @ fractional_matrix_power(expected.T @ expected, -0.5).real
    given = cooccurrence_vectors(lists_of(matrix), 80, 3)
    assert given.ids.tolist() == list(range(300))
    np.testing.assert_allclose(unit(given.vectors), unit(expected), atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (2, 50), (50, 2)])
def test_a_log_narrower_than_the_vectors_gives_finite_ones(shape):
    vectors = cooccurrence_vectors(lists_of(np.ones(shape, bool)), 16, 0).vectors
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 0.8, rtol=1e-4)


def test_in_a_large_catalogue_only_the_popular_items_are_given_vectors(monkeypatch):
    monkeypatch.setattr(cooccurrence, "MOST_VALUES", 3 * 4)
    users_of_item = np.array([1, 6, 0, 5, 2, 7])
    given = cooccurrence_vectors(lists_of(np.arange(7)[:, None] < users_of_item), 4, 0)
    values = np.zeros((6, 4), np.float32)
    given.overwrite(np.arange(6), values)
    assert np.flatnonzero(values.any(1)).tolist() == [1, 3, 5]


def test_one_step_recommends_far_better_than_after_a_random_start(tmp_path):
    settings = merge({}, library.plain(tmp_path) | {"train.max_steps": 1, "model.dim": 8})
    recall = {
        init: train(settings, model__init=init, run__dir=tmp_path / init)["metrics"]["recall@20"]
        for init in ("random", "cooccurrence")
    }
    assert recall["cooccurrence"] > max(0.6, 1.5 * recall["random"])


def test_two_ranks_start_as_the_unsharded_reference_does(ranks, tmp_path):
    plan = Plan.of(load_config(merge({}, library.plain(tmp_path)), {"model.init": "cooccurrence"}))
    plan = prepare(plan, run_here, Location.of(tmp_path))
    checks = list(compare_with_reference(plan, 2, run_without_folder(TrainBriefly(2), plan, ranks.executor(2))))
    assert "tables.items" in {check.name for check in checks}
    assert [check for check in checks if not check.error < 1e-2] == []
