import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import ray

import rayrec
from rayrec import RunFailed, UserError
from rayrec.cli import main
from rayrec.cluster import heartbeats, trainer
from rayrec.cluster.trainer import RayExecutor
from rayrec.config.loading import load_config, to_yaml
from rayrec.training.launch import run_without_folder
from rayrec.training.plan import Plan
from tests.cluster.conftest import ON_THE_CLUSTER, WORKER_NODE, ray_processes
from tests.conftest import S3_SECRET
from tests.helpers import command, lines, train, wait_for, write
from tests.tasks.seq2seq.test_task import numbers  # noqa: F401
from tests.tasks.session.test_data import random_log
from tests.tasks.session.test_models import SESSIONS
from tests.test_plugins import own_settings
from tests.training.test_same_run import assert_same_run

pytestmark = pytest.mark.ray


def newest_checkpoint(settings):
    return max((int(path.name[5:]) for path in Path(settings["run.dir"]).glob("checkpoints/step-*")), default=0)


def test_on_s3_with_an_elastic_range(cluster, on_cluster, s3, s3_logs, tmp_path):
    gzipped = s3 / "one.gz"
    gzipped.write(write(tmp_path / "one.gz", lines(3000)).read_bytes())
    on_cluster |= {"data.train": str(gzipped), "data.valid": f"{s3_logs}/valid.tsv", "train.max_steps": 100}
    remote = {"run.dir": f"{s3}/on-ray", "cluster.workers": [1, 2]}
    result = rayrec.train(on_cluster, remote, address=cluster.address)
    assert result["workers"] == 2
    assert_same_run(result, train(on_cluster), exactly=False)
    assert S3_SECRET.encode() not in (s3 / "on-ray" / "ray.log").read()


def test_kill_a_worker_then_a_node_then_the_driver(cluster, on_cluster, ranks, tmp_path):
    """With a checkpoint at every step, a kill is as likely as not to land in one."""
    settings = on_cluster | {"cluster.workers": 2, "model.dropout": 0.2, "train.max_steps": 1500, "eval.keep": "last"}
    settings |= {"data.train": str(write(tmp_path / "rows.tsv", lines(40_000))), "data.block_mb": 0.5}
    (tmp_path / "config.yaml").write_text(to_yaml(settings | {"checkpoint.every": 1}))

    def let_it_train():
        target = newest_checkpoint(settings) + 20
        wait_for(lambda: driver.poll() is not None or newest_checkpoint(settings) > target)
        time.sleep(random.random() / 10)
        assert driver.poll() is None

    with subprocess.Popen(command("train", tmp_path / "config.yaml", "--address", cluster.address)) as driver:
        try:
            let_it_train()
            random.choice(ray_processes("RayTrainWorker")).kill()
            let_it_train()
            raylets = {worker.ppid() for worker in ray_processes("RayTrainWorker")}
            node = next(each for each in cluster.worker_nodes if each.all_processes["raylet"][0].process.pid in raylets)
            resources = node.get_resource_and_label_spec()
            cluster.remove_node(node, allow_graceful=False)
            let_it_train()
            cluster.add_node(**WORKER_NODE | {"num_gpus": resources.num_gpus, "resources": _declared(resources)})
        finally:
            driver.kill()
    wait_for(lambda: not ray_processes("RayTrainWorker"), 30)
    saved = newest_checkpoint(settings)
    settings["train.max_steps"] = saved + 50
    result = rayrec.train(settings, address=cluster.address)
    assert 60 < result["resumed_from"] <= saved
    assert_same_run(result, ranks.train(2, settings, run__dir=tmp_path / "unbroken"), exactly=True)


def test_a_frozen_worker_is_replaced_and_does_not_hold_up_a_stop(cluster, on_cluster, tmp_path, monkeypatch, capsys):
    settings = on_cluster | {"train.max_steps": 10**6, "checkpoint.every": 10, "eval.keep": "last"}
    monkeypatch.setattr(heartbeats, "SILENT_SECONDS", 3)
    monkeypatch.setattr(heartbeats, "SILENT_SECONDS_WHEN_STOPPING", 0)
    frozen = []

    def freeze_twice():
        try:
            for _ in range(2):
                target = newest_checkpoint(settings) + 20
                wait_for(lambda target=target: newest_checkpoint(settings) > target)
                frozen.extend(ray_processes("RayTrainWorker"))
                frozen[-1].suspend()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        freezing = pool.submit(freeze_twice)
        with pytest.raises(rayrec.Interrupted, match="Stopped without saving"):
            rayrec.train(settings, address=cluster.address)
        freezing.result()
    assert f"Worker 0 (process {frozen[0].pid} on 127.0.0.1) has been silent" in capsys.readouterr().err
    settings["train.max_steps"] = newest_checkpoint(settings) + 5
    assert train(settings)["digest"] == train(settings, run__dir=tmp_path / "unbroken")["digest"]


def _declared(spec):
    return {name: amount for name, amount in spec.resources.items() if not name.startswith("node:")}


def test_an_error_on_one_rank_ends_the_run_at_once(cluster, on_cluster, tmp_path):
    def job(plan, group, loader, link):
        with open(tmp_path / "starts", "a") as starts:
            print(time.time(), file=starts)
        group.all_gather(None)
        if group.rank == 1:
            raise ZeroDivisionError("the real cause")
        group.all_gather(None)

    with pytest.raises(RunFailed, match=r"Worker 1 failed(.|\n)*ZeroDivisionError: the real cause\n$"):
        run_without_folder(job, Plan.of(load_config(on_cluster, {"cluster.workers": 2})), RayExecutor(cluster.address))
    starts = list(map(float, (tmp_path / "starts").read_text().split()))
    assert len(starts) == 2
    assert time.time() - max(starts) < 30


def test_lost_workers_are_replaced_a_bounded_number_of_times(cluster, on_cluster, tmp_path):
    def job(plan, group, loader, link):
        import os

        with open(tmp_path / "starts", "a") as starts:
            starts.write("x")
        os._exit(1)

    with pytest.raises(RunFailed, match="max_failures=1"):
        run_without_folder(
            job, Plan.of(load_config(on_cluster, {"cluster.max_failures": 1})), RayExecutor(cluster.address)
        )
    assert (tmp_path / "starts").read_text() == "xx"


def test_an_error_inside_a_reading_task_is_the_users_own(cluster, on_cluster, tmp_path, capsys):
    data = write(tmp_path / "cut.gz", lines(20_000))
    data.write_bytes(data.read_bytes()[:-1000])
    (tmp_path / "config.yaml").write_text(to_yaml(on_cluster | {"data.train": str(data)}))
    with pytest.raises(SystemExit, match="2"):
        main(["train", str(tmp_path / "config.yaml"), "--address", cluster.address])
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"Error: {data} cannot be read")


def test_workers_are_scheduled_on_declared_gpus(cluster, settings, tmp_path, monkeypatch):
    """The GPUs are only declared, so the workers report where they are and compute nothing."""
    from rayrec.cluster import torch_trainer

    def report_placement(job, plan, allocation, coordinator):
        from ray.train.collective import broadcast_from_rank_zero

        mine = ray.get_gpu_ids(), ray.get_runtime_context().get_node_id()
        first = broadcast_from_rank_zero(mine)
        if ray.train.get_context().get_world_rank() == 1:
            ray.get(coordinator.report.remote([], [first, mine]))

    monkeypatch.setattr(torch_trainer, "run_worker", report_placement)
    placed = {"cluster.workers": 2, "cluster.gpu_type": "H100", "run.dir": tmp_path / "placed"}
    plan = Plan.of(load_config(settings, placed))
    (gpus, node), (other_gpus, other_node) = run_without_folder(None, plan, RayExecutor(cluster.address))
    assert (sorted(map(int, gpus + other_gpus)), node) == ([0, 1], other_node)
    with pytest.raises(UserError, match=r"do not fit. The run needs 3 workers with .* GPU 1 each"):
        rayrec.train(settings, {"cluster.workers": 3, "cluster.device": "cuda"}, address=cluster.address)


def test_a_path_that_another_node_cannot_see_is_refused(cluster, on_cluster, logs, monkeypatch):
    monkeypatch.chdir(logs)  # /proc/self/cwd now leads here for this process alone
    with pytest.raises(UserError, match="cannot see /proc/self/cwd/valid.tsv"):
        rayrec.train(on_cluster, {"data.valid": "/proc/self/cwd/valid.tsv"}, address=cluster.address)


def test_a_busy_cluster_says_what_a_text_run_waits_for(cluster, numbers, tmp_path, monkeypatch, capsys):  # noqa: F811
    settings = numbers | {"train.epochs": 2, "eval.each_epoch": True, "model.dropout": 0, "model.attention_dropout": 0}
    on_ray = ON_THE_CLUSTER | {"cluster.workers": 2, "run.dir": tmp_path / "ray"}
    monkeypatch.setattr(trainer, "_QUIET_SECONDS", 1)
    with ray.init(cluster.address), ThreadPoolExecutor(1) as pool:
        taken = ray.util.placement_group([{"slot": 3}] * 2)
        assert taken.wait(30)
        running = pool.submit(rayrec.train, settings, on_ray)
        try:
            wait_for(lambda: "slot 1 each. Free now: " in capsys.readouterr().err)
        finally:
            ray.util.remove_placement_group(taken)
        found = running.result()
        assert ray.is_initialized()
    expected = train(settings, run__dir=tmp_path / "here")
    assert (found["digest"], found["loss"]) == (expected["digest"], pytest.approx(expected["loss"], rel=0.01))


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_scoring_on_ray_data_equals_scoring_here(cluster, settings, logs, tmp_path, capsys, device):
    model = train(settings)["run_dir"]
    capsys.readouterr()
    for where in (["--local", "--device", device], ["--address", cluster.address, "--device", device]):
        with pytest.raises(SystemExit, match="0"):
            main(["predict", model, str(logs / "train"), "-o", str(tmp_path / f"{where[0]}.parquet"), *where])
        with pytest.raises(SystemExit, match="0"):
            main(["eval", model, str(logs / "train"), "--json", *where])
    assert pq.read_table(tmp_path / "--local.parquet") == pq.read_table(tmp_path / "--address.parquet")
    here, there = capsys.readouterr().out.splitlines()[1::2]
    assert json.loads(here) == json.loads(there)


def test_submit_follows_the_job_and_ray_job_stop_saves_first(cluster, on_cluster, logs, tmp_path):
    """With mixed sources, and a model, a reader and a transform of the user's own."""
    settings = own_settings(on_cluster, tmp_path) | {"data.train": None, "data.valid": None, "train.log_every": 5}
    other = {"train": str(logs / "train"), "constants": {"hour": "26100100"}, "keep_negatives": 0.5}
    settings["data"] = {"sources": {"other": other, "own": settings["data"] | {"ratio": 2}}}
    (tmp_path / "my config.yaml").write_text(to_yaml(settings))
    arguments = command("submit", "train", "my config.yaml", "--address", cluster.jobs_api, "train.max_steps=1000000")
    history = Path(on_cluster["run.dir"], "metrics.jsonl")
    ray_job = [str(Path(sys.executable).with_name("ray")), "job"]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as client:
        job = client.stdout.readline().strip()
        wait_for(lambda: client.poll() is not None or (history.exists() and history.read_text()), 180)
        subprocess.run([*ray_job, "stop", "--address", cluster.jobs_api, job], check=True)
        shown = client.communicate(timeout=60)[1]
    assert (client.returncode != 0, "STOPPED" in shown) == (True, True), shown
    saved = newest_checkpoint(on_cluster)
    assert f"saved after step {saved}." in shown

    script = Path(__file__).parents[2] / "jobs" / "train.py"
    entrypoint = [sys.executable, script, tmp_path / "my config.yaml", f"train.max_steps={saved + 5}"]
    subprocess.run([*ray_job, "submit", "--address", cluster.jobs_api, "--", *entrypoint], check=True, timeout=180)
    found = json.loads(Path(settings["run.dir"], "result.json").read_text())
    expected = train(settings, train__max_steps=saved + 5, run__dir=tmp_path / "here")
    assert (found["resumed_from"], found["digest"]) == (saved, expected["digest"])
    assert found["metrics"] == pytest.approx(expected["metrics"], abs=0.01)


def test_an_event_log_is_prepared_on_ray_data(cluster, tmp_path):
    log = write(
        tmp_path / "log.csv", ["session,item,time", *(f"{s},{item},{day * 86400}" for s, item, day, _ in random_log(0))]
    )
    settings = SESSIONS | {"data.train": str(log), "data.valid": "last:7d", "data.block_mb": 0.01, "model.dropout": 0}
    on_ray = ON_THE_CLUSTER | {"cluster.workers": 2, "run.dir": tmp_path / "ray"}
    found, expected = (
        rayrec.train(settings, on_ray, address=cluster.address),
        train(settings, run__dir=tmp_path / "here"),
    )
    assert (found["digest"], found["metrics"]) == (expected["digest"], pytest.approx(expected["metrics"], abs=0.01))
