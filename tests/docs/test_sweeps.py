from tests.commands import cli
from tests.docs.test_commands import at_home, commands_of, shortened, users_files  # noqa: F401
from tests.helpers import ROOT


def test_the_sweep_of_the_manual(at_home):  # noqa: F811
    tune, train = map(shortened, commands_of(ROOT / "docs" / "sweeps.md"))
    assert "2 completed" in cli(*tune, "tune.trials=2", "tune.scheduler=none", "--local")
    assert "3 steps" in cli(*train, "--local")
