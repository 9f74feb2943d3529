"""Twenty million raw rows to a saved model, start-up included, against the strongest script for one machine."""

import time
from functools import partial

from benchmarks.common import criteo_files, medians, report, run_command, scratch_folder, train
from rayrec.config.loading import load_config

ROWS = 20_000_000


def ours() -> float:
    with scratch_folder() as scratch:
        return ROWS / train(scratch, "criteo-light", f"data.train={criteo_files(ROWS)}", "cache.use=false")["wall"]


def script(set_ups: set[str]) -> float:
    """The script's rows/s. Its set-up is added to `set_ups`."""
    with scratch_folder() as scratch:
        arguments = [criteo_files(ROWS), scratch / "model.pt", *load_config("criteo-light").features.sparse.rows]
        start = time.perf_counter()
        set_ups.add(run_command(["-m", "benchmarks.peers.one_machine", *arguments]).splitlines()[-1])
        return ROWS / (time.perf_counter() - start)


def main(rounds: int) -> None:
    criteo_files(ROWS)
    set_ups: set[str] = set()
    speeds = medians({"rayrec": ours, "script": partial(script, set_ups)}, rounds)
    peer = f"Polars and TorchRec (fused, {set_ups.pop()}), without Ray"
    report(
        "20M raw rows to a saved model on Ray, start-up included", speeds["rayrec"], peer, speeds["script"], "rows/s"
    )
