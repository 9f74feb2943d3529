import pytest

from tests.helpers import train
from tests.profiles.traffic import CLICKS, impressions


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """The run folder of a click model that was trained on independent rows."""
    folder = tmp_path_factory.mktemp("profiled") / "run"
    return train(CLICKS, data={"train": impressions(15_000, 1), "valid": "random:10%"}, run__dir=folder)["run_dir"]
