import pytest

from tests.helpers import SMALL, train


@pytest.fixture(scope="session")
def small_model(logs, tmp_path_factory):
    """The run folder of a click model with the columns of SMALL."""
    folder = tmp_path_factory.mktemp("small") / "run"
    return train(SMALL, data__train=str(logs / "train"), run__dir=folder, train__max_steps=10)["run_dir"]
