"""Raw text to training on Ray, and the time from the command to the first step, against a hand-made Ray script."""

import json
import time
from functools import partial

from benchmarks import step
from benchmarks.common import criteo_files, medians, report, run_command, scratch_folder, train
from benchmarks.plain_ray import on_loopback
from rayrec.config.loading import load_config
from rayrec.runtime.process import computing, local_cpus

ROWS = 4_000_000
RECIPE_STEPS = 260


def ours(cold: bool) -> dict[str, float]:
    with scratch_folder() as scratch:
        settings = ["criteo-light", f"data.train={criteo_files(ROWS)}", "cache.use=false"]
        if cold:
            result = train(scratch / "run", *settings, "train.max_steps=1", NUMBA_CACHE_DIR=str(scratch / "kernels"))
        else:
            result = train(scratch / "run", *settings)
    return {"start": result["to_first_step"], "steady": result["steady"] or 0}


def recipe(set_ups: set[str]) -> dict[str, float]:
    """The script's times. Its set-up is added to `set_ups`.

    Ray Data reads these rows ahead while the trainer starts and compiles, so the script's steady rate is at its best.
    """
    arguments = [criteo_files(ROWS), RECIPE_STEPS, local_cpus(), *load_config("criteo-light").features.sparse.rows]
    with on_loopback() as variables:
        launched = time.time()
        output = run_command(["-m", "benchmarks.peers.ray_recipe", *arguments], **variables)
    result = json.loads(output.partition("RESULT")[2].splitlines()[0])
    set_ups.add(result["set_up"])
    return {"start": result["first_step_at"] - launched, "steady": result["steady"]}


def main(rounds: int) -> None:
    criteo_files(ROWS)
    set_ups: set[str] = set()
    with computing():
        torchrec, bare_step = step.torchrec(load_config("criteo-light"), 100)
        contenders = {"warm": partial(ours, False), "step": bare_step, "cold": partial(ours, True)}
        found = medians(contenders | {"recipe": partial(recipe, set_ups)}, rounds)
    what, steady = "Raw text to training on Ray, steady", found["warm"]["steady"]
    report(what, steady, f"the bare step of {torchrec}", found["step"], "rows/s")
    script = "Ray Data with Polars, and a TorchTrainer with TorchRec"
    report(what, steady, f"{script} (fused, {set_ups.pop()})", found["recipe"]["steady"], "rows/s")
    for cache in ("warm", "cold"):
        what = f"Command to first step on Ray, {cache} kernel cache"
        report(what, found[cache]["start"], f"{script} (not compiled)", found["recipe"]["start"], "s")
