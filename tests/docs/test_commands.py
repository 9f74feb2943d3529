"""The manual's commands as they are typed, on small files of the names that it uses. Runs are cut to a few steps."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import csv
from typer.main import get_command

from rayrec.cli.app import app
from rayrec.config.loading import load_config, to_yaml
from rayrec.data.formats.synthetic import generate
from rayrec.upstream.importers.mindspore import SECTIONS
from tests import writers
from tests.commands import cli
from tests.docs.test_pages import PAGES
from tests.helpers import ROOT, train, write

CRITEO = load_config("criteo-light").build_task().inputs.encoder().columns
WAREHOUSE = ROOT / "docs" / "warehouse.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"
WITH_THEIR_OWN_TESTS = (WAREHOUSE, TUTORIAL)
SHORT = {"train.max_steps": 3, "run.tensorboard": False}
SMALLER = {
    "criteo-": ["features.sparse.rows=101"],
    "multi30k": ["features.vocabulary={kind: words}", "model.dim=16", "model.max_decode_length=4"],
}


def lines_of(page):
    """The lines of a page's shell blocks, with continued ones joined."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    return "".join(blocks).replace("\\\n", "").splitlines()


def commands_of(page):
    text = (
        "\n".join(lines_of(page))
        .replace("$day", "today")
        .replace("$before", "today")
        .replace("$(readlink -f production)", "production")
    )
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:^|&& )rayrec (.*)", text, re.MULTILINE)]


def needs_ray(words):
    return words[0] in ("tune", "submit", "verify") or "runs/sweep/best.yaml" in words or "--feed-data" in words


def shortened(words):
    smaller = [setting for name, own in SMALLER.items() if words[1].startswith(name) for setting in own]
    if words[0] in ("train", "tune"):
        return [*words, *smaller, *(f"{key}={value}" for key, value in SHORT.items())]
    return [*words, *smaller] if words[0] in ("time", "verify") else words


def write_clicks(path, seed):
    table = generate(CRITEO, 600, (seed,))
    for name, values in {"request_id": 600, "user": 9, "user_id": 9, "country": 3, "device": 2}.items():
        table = table.append_column(name, pa.array([row % values for row in range(600)]))
    path.parent.mkdir(parents=True, exist_ok=True)
    options = csv.WriteOptions(delimiter="\t" if seed else ",", quoting_style="none", quoting_header="none")
    csv.write_csv(
        table.append_column("click", table["label"]).drop_columns("label") if seed == 0 else table, path, options
    )


@pytest.fixture(scope="session")
def users_files(tmp_path_factory):
    home = tmp_path_factory.mktemp("manual")
    parts = ("train", "valid", "test", "today/early", "today/late")
    for seed, name in enumerate(["clicks.csv", *(f"logs/{part}/part.tsv" for part in parts)]):
        write_clicks(home / name, seed)
    write(home / "day_0", ["\t".join(["1", *"7" * 13, *"a" * 26])])
    events = ["session,item,time", *(f"{row // 4},{row % 11},{row // 4 * 86400}" for row in range(200))]
    sentences = [f"the {row % 7} dogs see {row % 5} cats on a hill by night" for row in range(40)]
    for name in ("train-item-views.csv", "today.csv"):
        write(home / name, events)
    for corpus in ("multi30k/train", "multi30k/valid", "multi30k/test2016", "few/train", "few/valid", "plain/a"):
        write(home / f"{corpus}.en", sentences)
        write(home / f"{corpus}.de", sentences[::-1])
    write(home / "ratings.csv.gz", ["user,item,rating", *(f"{row // 9},{row % 31},0" for row in range(400))])
    write(home / "readers.csv", ["user", "1", "2"])
    write(home / "english.txt", sentences[:3])
    shutil.copytree(ROOT / "examples", home / "examples")
    ratings = (f"{row % 9},{row % 13},{1 + row % 5},{row}" for row in range(900))
    subprocess.run(
        [
            sys.executable,
            "examples/movielens.py",
            write(home / "ratings.csv", ["userId,movieId,rating,timestamp", *ratings]),
            "ml",
        ],
        cwd=home,
        check=True,
    )
    ranking = {"extends": "criteo-light", "features.sparse.rows": 101}
    (home / "ranking.yaml").write_text(to_yaml(ranking))
    train(ranking | SHORT, data__train=str(home / "logs" / "train"), run__dir=home / "production")
    write_upstream_jobs(home)
    return home


def write_upstream_jobs(home):
    for part in (f"{role}/part-{number}" for role in ("train", "val") for number in range(256)):
        write(home / "criteo" / part, [])
    (home / "a.tfrecord").write_bytes(writers.WRITERS["tfrecord"]([{"src": [5]}]))
    sections = {name: {} for name in SECTIONS} | {"dataset_config": {"fine_tune_dataset": "a.tfrecord"}}
    (home / "finetune.json").write_text(json.dumps(sections))
    write(home / "diginetica" / "train" / "part-0", [f"{1 + row % 5},{1 + row % 7}\t3" for row in range(40)])
    job = {
        "dataset": [{"name": "data", "batch_size": 20, "data_path": "{workspace}/train"}],
        "hyper_parameters": {"gnn_propogation_steps": 1, "sparse_feature_number": 9, "sparse_feature_dim": 4},
        "mode": "runner",
        "runner": [{"name": "runner", "class": "train", "epochs": 1}],
        "phase": [{"name": "phase", "model": "{workspace}/model.py", "dataset_name": "data"}],
    }
    (home / "config.yaml").write_text(to_yaml(job))


@pytest.fixture
def at_home(users_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "home"))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands_of(page) and page not in WITH_THEIR_OWN_TESTS],
    ids=lambda page: page.name,
)
def test_commands_that_need_no_ray(page, at_home, monkeypatch, capfd):
    for line in lines_of(page):
        if line.startswith("python examples/shop_logs.py"):
            subprocess.run([sys.executable, *line.split()[1:]], check=True)
    for words in commands_of(page):
        if needs_ray(words) or words[0] == "serve":  # a server would never return
            get_command(app).commands[words[0]].make_context(words[0], words[1:])
            continue
        for earlier in words[1:3] if words[0] != "train" else ():
            if earlier.startswith("runs/") and not Path(earlier).exists():  # another page trains it
                shutil.copytree("production", earlier)
        if "<" in words:
            words, (_, piped, _, _) = words[:-4], words[-4:]
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.FileIO(piped))))
            words[words.index("-o") + 1] = "piped"
        local = ["--local"] * (words[0] == "train" or "--run" in words)
        shown = cli(*(word for word in shortened(words) if not word.startswith("cluster.workers")), *local)
        assert shown
