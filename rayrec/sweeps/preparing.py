"""Preparing a sweep's input and encoding it into the cache, once for all trials."""

from functools import partial
from typing import Any

from rayrec.config.loading import load_config
from rayrec.data.blocks import fill_cache
from rayrec.data.preparation import RunWork, run_here
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.sweeps.sweep import Sweep
from rayrec.training import status
from rayrec.training.caching import cache_root, caching
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare

FILL_HERE_BYTES = 2**28  # less input than this is encoded sooner than Ray Data starts


def prepare_input(sweep: Sweep, cache: Location, run: RunWork) -> dict[str, Any]:
    """Prepare the input and fill the `cache`. Returns the settings with which every trial then finds both."""
    status.waiting_for("Preparing the data for all trials")
    trial_overrides = {"cache.dir": str(cache), "cache.use": bool(sweep.base.cache.use)} | sweep.without_test
    plan = prepare_in_sweep(Plan.of(load_config(sweep.base, trial_overrides)), run, sweep.root)
    if not plan.source_keys("valid"):
        raise UserError(f"data.valid={sweep.base.data.holdout} needs times, which data.train lacks. Try last:10%.")
    _fill_cache(plan, run)
    return trial_overrides


def prepare_in_sweep(plan: Plan, run: RunWork, root: Location) -> Plan:
    """Prepare a plan in the folder that the trials of the sweep in `root` share."""
    return prepare(plan, run, root / "prepared")


def _fill_cache(plan: Plan, run: RunWork) -> None:
    with caching(plan, cache_root(plan.config, True)) as plan:
        groups = [group for source in plan.sources.values() for group in source.groups(0) if group.is_to_be_cached()]
        if sum(group.nbytes for group in groups) <= FILL_HERE_BYTES:
            run = run_here
        for _ in run([partial(fill_cache, group) for group in groups]):
            pass  # the tasks write to the cache, and their results are of no use here
