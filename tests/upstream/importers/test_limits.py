"""Small files of other systems that stand for far more than they hold."""

import json

import pytest
import yaml

from rayrec import UserError
from rayrec.upstream.importers.mindspore import SECTIONS, import_mindspore
from rayrec.upstream.importers.paddlerec.runners import import_paddlerec

DATASET = {"name": "d", "batch_size": 2, "data_path": "{workspace}/data", "sparse_slots": "click a b"}
JOB = {
    "workspace": "jobs",
    "mode": "r0",
    "dataset": [DATASET],
    "hyper_parameters": {"sparse_feature_number": 10, "sparse_feature_dim": 4, "fc_sizes": [4]},
    "runner": [{"name": "r0"}],
    "phase": [{"name": "p", "model": "model.py", "dataset_name": "d"}],
}
EXPORTING = {"epochs": 10_000, "save_inference_interval": 1, "save_inference_path": "exports"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"workspace": "w" * 200, "dataset": [DATASET | {"data_path": "{workspace}" * 200}]}, "4,096 characters"),
        ({"runner": [{"name": f"r{number}"} for number in range(101)]}, "runner has 101 entries"),
        ({"dataset": [DATASET | {"dense_slots": "v:9999 " * 20}]}, "more than 100,000 columns"),
        (
            {"runner": [EXPORTING | {"name": f"r{n}"} for n in range(4)], "mode": ["r0", "r1", "r2", "r3"]},
            "20,000 commands",
        ),
    ],
)
def test_a_paddlerec_job_cannot_multiply(tmp_path, changes, message):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB | changes))
    with pytest.raises(UserError, match=message):
        import_paddlerec(tmp_path / "job.yaml", tmp_path)


def test_mindspore_json_cannot_nest_without_end(tmp_path):
    deep = json.loads('{"a":' * 500 + "1" + "}" * 500)
    (tmp_path / "job.json").write_text(json.dumps({name: {"save_graphs": deep} for name in SECTIONS}))
    with pytest.raises(UserError, match="nests deeper than 16"):
        import_mindspore(tmp_path / "job.json", tmp_path)
