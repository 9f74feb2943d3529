"""Twenty million raw rows to a saved model, start-up included, against the strongest script for one machine."""

from benchmarks.common import criteo_files, medians, report, run_command, scratch_folder, seconds, train
from rayrec.config.loading import load_config

ROWS = 20_000_000


def ours(*flags: str) -> float:
    with scratch_folder() as scratch:
        return (
            ROWS / train(scratch, "criteo-light", f"data.train={criteo_files(ROWS)}", "cache.use=false", *flags)["wall"]
        )


def script() -> float:
    with scratch_folder() as scratch:
        arguments = [criteo_files(ROWS), scratch / "model.pt", *load_config("criteo-light").features.sparse.rows]
        return ROWS / seconds(lambda: run_command(["-m", "benchmarks.peers.one_machine", *arguments]))


def main(rounds: int) -> None:
    criteo_files(ROWS)
    speeds = medians({"on Ray": ours, "script": script, "`--local`": lambda: ours("--local")}, rounds)
    for where in ("on Ray", "`--local`"):
        report(
            f"20M raw rows to a saved model, {where}", speeds[where], "Polars and TorchRec", speeds["script"], "rows/s"
        )
