"""`rayrec serve --address` on the shared cluster, and the builder for Serve's own configs."""

import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

from rayrec.cluster.connection import connected
from tests.cluster.conftest import ray_processes
from tests.helpers import command, free_port, scores, table, train, wait_for
from tests.serving.test_service import case  # noqa: F401

TOKEN = "not-a-real-token-7f3a"
ROWS = table(30, seed=5).drop_columns("label")
CALLERS = 4


def replicas():
    return ray_processes("ServeReplica")


def listening_hosts(processes):
    family = [member for process in processes for member in (process, *process.children())]
    listeners = [each for member in family for each in member.net_connections() if each.status == "LISTEN"]
    return {listener.laddr.ip.removeprefix("::ffff:") for listener in listeners}


@pytest.mark.ray
def test_two_replicas_give_the_scores_of_predict_swap_and_outlive_a_kill(cluster, settings, tmp_path):
    large = {"features.sparse": {"columns": "C1..C5", "rows": [50, 101, 1_700_000, 997, 7]}, "train.max_steps": 3}
    runs = [train(settings | large, run__dir=tmp_path / "0")["run_dir"], train(settings, train__max_steps=3)["run_dir"]]
    expected = [scores(run, ROWS) for run in runs]
    link = tmp_path / "production"
    link.symlink_to(runs[0])
    arguments = command("serve", link, "--address", cluster.address, "--replicas", 2, "--port", 0)
    arguments += ["--poll-seconds", "0.1"]
    environment = os.environ | {"RAYREC_SERVE_TOKEN": TOKEN}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as run:
        try:
            url = re.search(r"http://[\d.:]+\d", run.stdout.readline() or pytest.fail(run.stderr.read()))[0]
            client = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False)

            def call():
                return client.post("/predict", json={"rows": ROWS.to_pylist()})

            def check_both_replicas_give(wanted):
                seen = set()
                while len(seen) < 2:
                    np.testing.assert_allclose(call().json()["score"], wanted, atol=1e-6)
                    for _ in range(2):
                        seen |= set(re.findall(r'replica="(\w+)"', client.get("/metrics").text))

            wait_for(lambda: len(replicas()) == 2)
            check_both_replicas_give(expected[0])
            assert httpx.post(f"{url}/predict", json={"rows": [{}]}, trust_env=False).status_code == 401
            of_serve = [*replicas(), *ray_processes("HAProxy"), *ray_processes("ProxyActor")]
            assert len(of_serve) == 4 and listening_hosts(of_serve) == {"127.0.0.1"}
            first, second = ({m.path for m in each.memory_maps() if "rayrec-models" in m.path} for each in replicas())
            assert first == second != set()

            (tmp_path / "next").symlink_to(runs[1])
            (tmp_path / "next").replace(link)
            wait_for(lambda: "Swapped" in run.stderr.readline())
            wait_for(lambda: "Swapped" in run.stderr.readline())
            check_both_replicas_give(expected[1])
            wait_for(lambda: not any(map(os.path.exists, first)))

            statuses, done = [], threading.Event()

            def keep_calling():
                while not done.is_set():
                    try:
                        statuses.append(call().status_code)
                    except httpx.TransportError:  # HAProxy hangs up on a request that the killed replica held
                        statuses.append(None)

            with ThreadPoolExecutor(CALLERS) as pool:
                callers = [pool.submit(keep_calling) for _ in range(CALLERS)]
                try:
                    wait_for(lambda: len(statuses) > 20)
                    replicas()[0].kill()
                    wait_for(lambda: len(statuses) > 150 or any(caller.done() for caller in callers))
                finally:
                    done.set()
            assert [caller.exception() for caller in callers] == [None] * CALLERS
            assert len(statuses) - statuses.count(200) <= CALLERS
            assert not any(TOKEN in value for process in of_serve[2:] for value in process.environ().values())
        finally:
            run.terminate()
        assert run.stdout.read() == "" and "graceful_shutdown" not in run.stderr.read()
    assert run.returncode == 0
    wait_for(lambda: not replicas())
    for log in Path(cluster.head_node.get_logs_dir_path()).rglob("*"):
        with suppress(OSError):
            assert TOKEN.encode() not in log.read_bytes(), log


@pytest.mark.ray
def test_the_other_tasks_answer_as_predict_from_two_replicas_each_behind_one_proxy(cluster, case):  # noqa: F811
    from ray import serve

    from rayrec.cluster.serve import build
    from rayrec.cluster.serve_proxy import Proxy

    def target(name):
        built = build({"model": str(case(name)[0].snapshot.folder), "replicas": 2})._bound_deployment
        as_a_node_would = {"num_cpus": 0, "runtime_env": {"env_vars": {"RAYREC_SERVE_TOKEN": TOKEN}}}
        return serve.RunTarget(
            built.options(ray_actor_options=as_a_node_would).bind(*built.init_args), name, f"/{name}"
        )

    targets = [target(name) for name in ("session", "retrieval", "text")]
    proxy = Proxy("127.0.0.1", free_port(), is_haproxy=False, only_machine=None)
    client = httpx.Client(base_url=proxy.url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False)
    with connected(cluster.address):
        try:
            proxy.start_serve()
            serve.run_many(targets)
            for name in (each.name for each in targets):
                model, rows = case(name)
                wanted = model.predict(rows).to_pydict()
                for _ in range(10):
                    answer = client.post(f"/{name}/predict", json={"rows": rows.to_pylist()}).json()
                    assert answer.keys() == wanted.keys()
                    for column in wanted.keys() - {"scores"}:
                        assert answer[column] == wanted[column]
                    np.testing.assert_allclose(answer.get("scores", 0), wanted.get("scores", 0), atol=1e-6)
            assert httpx.post(f"{proxy.url}/text/predict", json={"rows": []}, trust_env=False).status_code == 401
            assert len(replicas()) == 6 and listening_hosts(replicas()) == {"127.0.0.1"}
        finally:
            serve.shutdown()
