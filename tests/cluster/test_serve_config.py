"""The application that a config of Ray Serve's builds, and the RayService in deploy/. No cluster is started."""

import inspect
import re

import pytest
import yaml
from ray.serve._private import constants
from ray.serve.schema import ServeDeploySchema

from rayrec import UserError
from rayrec.cluster import serve_proxy
from rayrec.cluster.serve import BuildArguments, build
from rayrec.cluster.serve_proxy import WITH_HAPROXY, Proxy
from rayrec.serving.settings import TOKEN_VARIABLE
from tests.helpers import ROOT

SERVICE = yaml.safe_load((ROOT / "deploy" / "rayservice.yaml").read_text())["spec"]
PAGE = (ROOT / "docs" / "deploying.md").read_text()


def deployment_of(config):
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(config)).applications
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    return build(application.args)._bound_deployment


def test_the_rayservice_has_room_for_its_replicas_and_gives_them_a_token():
    cluster, deployment = SERVICE["rayClusterConfig"], deployment_of(SERVICE["serveConfigV2"])
    (workers,) = cluster["workerGroupSpecs"]
    scaling = deployment._deployment_config.autoscaling_config
    in_a_pod = int(workers["rayStartParams"]["num-cpus"]) // deployment.ray_actor_options["num_cpus"]
    assert 1 < scaling.min_replicas < scaling.max_replicas <= in_a_pod * workers["maxReplicas"]
    for group in (cluster["headGroupSpec"], workers):
        variables = {each["name"]: each for each in group["template"]["spec"]["containers"][0]["env"]}
        assert "secretKeyRef" in variables[TOKEN_VARIABLE]["valueFrom"]
        of_serve = {name: each["value"] for name, each in variables.items() if name.startswith("RAY_SERVE")}
        assert of_serve.items() <= WITH_HAPROXY.items() and of_serve["RAY_SERVE_ENABLE_HA_PROXY"] == "1"
    image = (ROOT / "deploy" / "Dockerfile").read_text()
    assert f"ARG RAY_VERSION={cluster['rayVersion']}\n" in image and re.search(r"'\.\[[\w,]*\bserve\b", image)


def test_the_manuals_config_builds_and_every_argument_is_described():
    (plan,) = deployment_of(re.search(r"```yml\n(.*?)```", PAGE, re.DOTALL)[1]).init_args
    assert (plan.settings.limits.rows, plan.host, plan.settings.trusted_network) == (1000, "0.0.0.0", False)
    assert [name for name in BuildArguments.model_fields if f"`{name}`" not in PAGE] == []


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({}, "model"),
        ({"model": "m", "replica": 2}, "replicas"),
        ({"model": "m", "replicas": "3..2"}, "not 3..2"),
        ({"model": "m", "replicas": 0}, "from 1"),
        ({"model": "m", "limits": {"row": 5}}, "row"),
        ({"model": "m", "token": "abc"}, "token"),
    ],
)
def test_wrong_arguments_are_refused_by_name(args, words):
    with pytest.raises(UserError, match=words):
        build(args)


def test_ray_serve_knows_the_variables_that_are_set_for_it():
    assert [name for name in WITH_HAPROXY if f'"{name}"' not in inspect.getsource(constants)] == []


@pytest.mark.parametrize(
    ("host", "machines", "autoscales", "is_haproxy"),
    [
        ("localhost", 1, False, True),
        ("127.0.0.1", 2, False, False),
        ("127.0.0.1", 1, True, False),
        ("0.0.0.0", 2, False, True),
        ("192.0.2.1", 2, False, False),
    ],
)
def test_haproxy_is_chosen_only_where_it_can_reach_every_replica(monkeypatch, host, machines, autoscales, is_haproxy):
    nodes = [{"NodeManagerAddress": f"192.0.2.{number}", "Alive": True} for number in range(machines)]
    monkeypatch.setattr("ray.nodes", lambda: nodes)
    monkeypatch.setattr(serve_proxy.ray_compat, "has_autoscaler", lambda: autoscales)
    monkeypatch.setattr(serve_proxy, "_free_port", lambda host, port: port)
    proxy = Proxy.choose(host, 8000)
    assert (proxy.is_haproxy, proxy.is_on_every_node) == (is_haproxy, host == "0.0.0.0")
