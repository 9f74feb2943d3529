import json
import signal
import subprocess
from pathlib import Path

import pytest
import ray

import rayrec
from rayrec.cluster.resources import allocate_trials
from rayrec.cluster.tune_hooks import SweepOnRay
from rayrec.config.loading import to_yaml
from rayrec.config.schema import ClusterConfig
from rayrec.sweeps import outages, preparing
from tests.helpers import command, lines, train, wait_for, write
from tests.test_plugins import OWN_CODE


def trials(settings):
    return {
        path.parent.name: json.loads(path.read_text()) for path in Path(settings["run.dir"]).glob("trials/*/trial.json")
    }


def ended(settings):
    return {name: trial for name, trial in trials(settings).items() if trial["status"] != "running"}


def test_concurrency():
    assert allocate_trials(ClusterConfig(), None, [{"CPU": 2}])[1] == 2
    assert allocate_trials(ClusterConfig(threads=4), 3, [{"CPU": 16}])[1] == 3
    allocation, count = allocate_trials(ClusterConfig(gpus_per_worker=0.25), None, [{"CPU": 16, "GPU": 2}])
    assert (allocation.per_worker, count) == ({"CPU": 1, "GPU": 0.25}, 8)
    for cpus in (2, 7, 64):
        allocation, count = allocate_trials(ClusterConfig(workers=2), None, [{"CPU": cpus}])
        assert allocation.reader_cpus > 0
        assert count * (2 * allocation.per_worker["CPU"] + 2 * allocation.readers * allocation.reader_cpus) < cpus


@pytest.mark.ray
def test_two_worker_trials_are_stopped_on_two_cpus(settings, monkeypatch):
    """The config's own rate learns; the others learn nothing, or diverge."""
    settings |= {"cluster": {"workers": 2, "device": "cpu"}, "data.train": "synthetic:100000", "data.block_mb": 1}
    settings |= {
        "optimizer": {"name": "sgd", "lr": 0.2},
        "tune": {"search": "grid", "space": {"optimizer.lr": {"grid": [1e-9, 1e20]}}},
    }
    monkeypatch.setattr(preparing, "FILL_HERE_BYTES", 0)
    with ray.init("local", num_cpus=2, include_dashboard=False):
        result = rayrec.tune(settings)
        wait_for(lambda: ray.available_resources().get("CPU") == 2, 20)
    assert [trial["status"] for _, trial in sorted(trials(settings).items())] == [
        "completed",
        "stopped",
        "diverged",
    ]
    assert [path.parent.name for path in Path(settings["run.dir"]).glob("trials/*/checkpoints")] == ["000"]
    assert json.loads(Path(settings["run.dir"], "trials", "000", "result.json").read_text())["workers"] == 2
    assert result["metrics"] == result["start"]


@pytest.mark.ray
def test_a_stopped_and_then_killed_sweep_resumes(cluster, on_cluster, tmp_path):
    space = {"optimizer.lr": {"log_uniform": [1e-5, 0.1]}, "features.sparse.rows": {"choice": [50, 500]}}
    space["model.hidden"] = {"choice": [8, 16]}
    settings = on_cluster | {"train.epochs": 4, "tune": {"trials": 24, "space": space}}
    settings |= {"code": str(OWN_CODE), "model": {"name": "gated"}}
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    arguments = command("tune", tmp_path / "config.yaml", "--address", cluster.address)
    for count, number, code in ((3, signal.SIGINT, 130), (12, signal.SIGKILL, -9)):
        with subprocess.Popen(arguments, stdout=subprocess.PIPE) as driver:
            wait_for(lambda count=count, driver=driver: driver.poll() is not None or len(ended(settings)) >= count)
            driver.send_signal(number)
            assert (driver.communicate(timeout=60)[0], driver.returncode) == (b"", code)
    before = ended(settings)
    result = rayrec.tune(settings, address=cluster.address)
    assert len(before) < len(ended(settings)) == 24
    assert before.items() <= ended(settings).items()
    assert (result["trials"].keys(), ended(settings)["000"]["status"]) == ({"completed", "stopped"}, "completed")
    assert (tmp_path / ".rayrec-cache").is_dir()
    again = train(Path(settings["run.dir"], "best.yaml"), run__dir=tmp_path / "again", cache__use=False)
    assert again["metrics"]["auc"] == pytest.approx(result["metrics"]["auc"], abs=1e-3)


@pytest.mark.ray
def test_a_lasting_outage_ends_a_sweep_with_its_cause(cluster, on_cluster, tmp_path, monkeypatch, capsys):
    data = write(tmp_path / "rows.tsv", lines(400))
    space = {"search": "grid", "scheduler": "none", "concurrency": 1, "space": {"seed": {"grid": [1, 2]}}}
    settings, assign = on_cluster | {"data.train": str(data), "tune": space}, SweepOnRay.assign

    def assign_and_take_the_input_away(sweep_state, trial_id):
        if ended(settings):
            data.unlink(missing_ok=True)
        return assign(sweep_state, trial_id)

    monkeypatch.setattr(SweepOnRay, "assign", assign_and_take_the_input_away)
    monkeypatch.setattr(outages, "PAUSES", [0.1])
    with pytest.raises(rayrec.RunFailed, match=r"not finished. Trial 001 could not run: .*rows.tsv does not exist"):
        rayrec.tune(settings, address=cluster.address)
    assert "Trial 001 waits and tries again" in capsys.readouterr().err
    assert {name: trial["status"] for name, trial in trials(settings).items()} == {"000": "completed", "001": "running"}
    assert not Path(settings["run.dir"], "result.json").exists()
