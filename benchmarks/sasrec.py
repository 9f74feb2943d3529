"""How soon rayrec, RecTools and RePlay reach the published score of SASRec on Amazon Beauty.

RAYREC_DATA names a folder that holds amazon-beauty/events.csv.gz. The project ships no data. The two libraries cannot
share an environment, so RAYREC_RECTOOLS_PYTHON and RAYREC_REPLAY_PYTHON each name a Python that has one of them.

A peer's time is that of training alone, and it may stop at the first epoch whose test score is good enough. rayrec's is
that of its whole command less validation, for a number of epochs that is fixed beforehand. RecTools, the slower peer,
runs once, and only for as long as RePlay needed.
"""

import json
import os
import subprocess
from pathlib import Path

from benchmarks.common import medians, report, run_command, scratch_folder, train
from benchmarks.sequential import write_split

PUBLISHED_NDCG = 0.0531
EPOCHS = 5
QUICK = [f"train.epochs={EPOCHS}", f"schedule.decay_epochs={EPOCHS}", "train.precision=bf16", "eval.at=[]"]
"""How `amazon-sequential` is changed for a short run."""
MOST_SECONDS = 600
PYTHONS = {"rectools": "RAYREC_RECTOOLS_PYTHON", "replay": "RAYREC_REPLAY_PYTHON"}


def quick_run(training: Path, whole: Path) -> dict[str, float]:
    with scratch_folder() as run:
        result = train(run, "amazon-sequential", f"data.train={training}", *QUICK, "run.tensorboard=false", "--local")
        tested = json.loads(run_command(["-m", "rayrec", "eval", run, whole, "--json"]))["metrics"]
    return {"ndcg": tested["ndcg@10"], "seconds": result["wall"] - result["timings"]["phases"]["evaluation"]}


def peer_run(library: str, events: Path, most_seconds: float) -> dict[str, float]:
    script = Path(__file__).parent / "peers" / "sasrec_libraries.py"
    limits = [f"--target={PUBLISHED_NDCG}", f"--seconds={most_seconds}"]
    command = [os.environ[PYTHONS[library]], script, library, events, *limits]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main(rounds: int) -> None:
    if missing := [name for name in ("RAYREC_DATA", *PYTHONS.values()) if name not in os.environ]:
        return print(f"| SASRec | skipped: {missing[0]} is not set | | |")
    with scratch_folder() as scratch:
        training, whole = write_split(Path(os.environ["RAYREC_DATA"], "amazon-beauty", "events.csv.gz"), scratch)
        contenders = {
            "rayrec": lambda: quick_run(training, whole),
            "RePlay": lambda: peer_run("replay", whole, MOST_SECONDS),
        }
        ours, replay = medians(contenders, rounds).values()
        rectools = peer_run("rectools", whole, replay["seconds"])
    what = f"Amazon Beauty, to an NDCG@10 of {PUBLISHED_NDCG} ({ours['ndcg']:.4f} reached)"
    for name, peer in {"RePlay": replay, "RecTools": rectools}.items():
        report(what, ours["seconds"], f"{name} ({peer['ndcg']:.4f} reached)", peer["seconds"], "s")
