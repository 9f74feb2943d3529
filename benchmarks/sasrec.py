"""How soon rayrec, RecTools and RePlay reach the published score of SASRec on Amazon Beauty.

RAYREC_DATA names a folder that holds amazon-beauty/events.csv.gz. The project ships no data. The two libraries cannot
share an environment, so RAYREC_RECTOOLS_PYTHON and RAYREC_REPLAY_PYTHON each name a Python that has one of them.

A peer's time is that of training alone, and it may stop at the first epoch whose test score is good enough. rayrec's is
that of its whole command less validation, for the first of a few lengths of run that is good enough. A peer is
stopped after the epoch in which it passes six times rayrec's time.
"""

import json
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.common import medians, report, run_command, scratch_folder, train
from benchmarks.sequential import write_split

PUBLISHED_NDCG = 0.0531
EPOCHS = [5, 6, 8, 12]
QUICK = ["model={dropout: 0.3, layer_dropout: 0}", "train.precision=bf16", "eval.at=[]", "run.tensorboard=false"]
"""How `amazon-sequential` is changed for a short run, which needs less dropout. Chosen on the validation items."""
PATIENCE = 6
PYTHONS = {"replay": "RAYREC_REPLAY_PYTHON", "rectools": "RAYREC_RECTOOLS_PYTHON"}


def quick_run(training: Path, whole: Path, epochs: int) -> dict[str, float]:
    length = [f"train.epochs={epochs}", f"schedule.decay_epochs={epochs}"]
    with scratch_folder() as run:
        result = train(run, "amazon-sequential", f"data.train={training}", *QUICK, *length, "--local")
        tested = json.loads(run_command(["-m", "rayrec", "eval", run, whole, "--json"]))["metrics"]
    return {"ndcg": tested["ndcg@10"], "seconds": result["wall"] - result["timings"]["phases"]["evaluation"]}


def peer_run(library: str, events: Path, most_seconds: float) -> dict[str, float]:
    script = Path(__file__).parent / "peers" / "sasrec_libraries.py"
    limits = [f"--target={PUBLISHED_NDCG}", f"--seconds={most_seconds}"]
    command = [os.environ[PYTHONS[library]], "-E", script, library, events, *limits]  # -E ignores PYTHONPATH
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main(rounds: int) -> None:
    if missing := [name for name in ("RAYREC_DATA", *PYTHONS.values()) if name not in os.environ]:
        return print(f"| SASRec | skipped: {missing[0]} is not set | | |")
    with scratch_folder() as scratch:
        files = write_split(Path(os.environ["RAYREC_DATA"], "amazon-beauty", "events.csv.gz"), scratch)
        for epochs in EPOCHS:
            runs = [quick_run(*files, epochs)]
            if runs[0]["ndcg"] >= PUBLISHED_NDCG:
                break
        runs += [quick_run(*files, epochs) for _ in range(rounds - 1)]
        ours = statistics.median(run["seconds"] for run in runs)
        what = f"Amazon Beauty, to an NDCG@10 of {PUBLISHED_NDCG} ({runs[0]['ndcg']:.4f} in {epochs} epochs)"
        print(f"  rayrec: {runs}", file=sys.stderr, flush=True)
        for library in PYTHONS:
            peer = medians({library: partial(peer_run, library, files[1], PATIENCE * ours)}, rounds)[library]
            report(what, ours, f"{library} ({peer['ndcg']:.4f} in {peer['epochs']} epochs)", peer["seconds"], "s")
