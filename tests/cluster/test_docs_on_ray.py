import pytest

from tests.commands import cli
from tests.docs.test_commands import at_home, commands_of, shortened, users_files  # noqa: F401
from tests.helpers import ROOT


@pytest.mark.ray
def test_the_sweep_of_the_manual(cluster, at_home):  # noqa: F811
    tune, train = map(shortened, commands_of(ROOT / "docs" / "sweeps.md"))
    assert "2 completed" in cli(
        *tune, "tune.trials=2", "tune.scheduler=none", "cluster.device=cpu", "--address", cluster.address
    )
    assert "3 steps" in cli(*train, "--local")
