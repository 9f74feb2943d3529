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


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link within the repository. The anchor may be empty."""
    links = re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    readme, *manual = PAGES
    assert set(manual) - {target for target, _ in links_of(readme)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_and_overrides_are_real(page):
    text = page.read_text().replace("\\\n", "")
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
