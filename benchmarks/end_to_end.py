"""Raw text to training on Ray, and the time from the command to the first step, against the usual Ray recipe."""

import json
import time
from functools import partial

from benchmarks.common import criteo_files, medians, report, run_command, scratch_folder, train
from rayrec.config.loading import load_config
from rayrec.runtime.process import local_cpus

ROWS = 4_000_000
RECIPE_STEPS = 500


def ours(cold: bool) -> dict[str, float]:
    with scratch_folder() as scratch:
        environment = {"NUMBA_CACHE_DIR": str(scratch / "kernels")} if cold else {}
        arguments = ["criteo-light", f"data.train={criteo_files(ROWS)}", *["train.max_steps=1"] * cold]
        result = train(scratch / "run", *arguments, **environment)
    return {"start": result["to_first_step"], "steady": result["steady"] or 0}


def recipe(threads: int) -> dict[str, float]:
    launched, table_rows = time.time(), load_config("criteo-light").features.sparse.rows
    output = run_command(["-m", "benchmarks.peers.ray_recipe", criteo_files(ROWS), RECIPE_STEPS, threads, *table_rows])
    result = json.loads(output.partition("RESULT")[2].splitlines()[0])
    return {"start": result["first_step_at"] - launched, "steady": result["steady"]}


def main(rounds: int) -> None:
    criteo_files(ROWS)
    # The recipe may use as many threads as rayrec; it is given whichever count suits it.
    best = max({1, local_cpus()}, key=lambda threads: recipe(threads)["steady"])
    found = medians(
        {"warm": partial(ours, False), "cold": partial(ours, True), "recipe": partial(recipe, best)}, rounds
    )
    peer = found["recipe"]
    report("Raw text to training on Ray", found["warm"]["steady"], "usual Ray recipe", peer["steady"], "rows/s")
    for cache in ("warm", "cold"):
        report(
            f"Command to first step, {cache} kernel cache",
            found[cache]["start"],
            "usual Ray recipe",
            peer["start"],
            "s",
        )
