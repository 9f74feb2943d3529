import re
import runpy
import shlex

import pytest
import yaml
from ray.autoscaler._private.util import validate_config

from rayrec.cluster.resources import allocate
from rayrec.config.loading import load_config, read_settings
from rayrec.sweeps.sweep import read_space
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "write_config_reference.py"))
    assert script["PAGE"].read_text() == script["reference"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_configs_and_overrides_are_real(page):
    text = page.read_text().replace("\\\n", "")
    assert [link for link in re.findall(r"]\(([^)#]+)", text) if not (page.parent / link).exists()] == []
    for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        settings = read_settings(yaml.safe_load(block))
        assert read_space(settings) if "tune" in settings else load_config(settings)
    for line in re.findall(r"^rayrec (?:submit )?(?:train|tune|time|verify) (.*)", text, re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        if not name.endswith(".yaml"):
            assert load_config(name, [word for word in words if "=" in word])


def test_the_deployment_files_fit_their_job():
    launcher = yaml.safe_load((ROOT / "deploy" / "cluster.yaml").read_text())
    validate_config(launcher)
    _, _, name, *overrides = yaml.safe_load((ROOT / "deploy" / "rayjob.yaml").read_text())["spec"]["entrypoint"].split()
    gpus = launcher["available_node_types"]["gpu"]
    assert allocate(load_config(name, overrides).cluster, [gpus["resources"]] * gpus["max_workers"]).on_gpu
    for node_type in launcher["available_node_types"].values():
        assert {"ImageId", "IamInstanceProfile"} <= node_type["node_config"].keys()  # Ray's defaults start no worker
    cluster = yaml.safe_load((ROOT / "deploy" / "rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert f"ARG RAY_VERSION={cluster['rayVersion']}\n" in (ROOT / "deploy" / "Dockerfile").read_text()
    copied = re.findall(r"^COPY (.*) \S+$", (ROOT / "deploy" / "Dockerfile").read_text(), re.MULTILINE)
    assert all((ROOT / name).exists() for names in copied for name in names.split())
