"""A task's pass over its data, done once for a run or a sweep."""

from dataclasses import astuple, replace

import safetensors.numpy
import xxhash

from rayrec.data.cache import entry_key
from rayrec.data.preparing import Learned, Run
from rayrec.data.rejects import Rejects, check_first_rows
from rayrec.data.rows import BadRow
from rayrec.storage import Location
from rayrec.training.config import Config
from rayrec.training.plan import Plan
from rayrec.training.run_folder import RunFolder, find_model, newest_checkpoint


def prepare(plan: Plan, run: Run, root: Location | None = None) -> Plan:
    """The plan with its task ready and its sources final. Files go under `root`, by default the run's `prepared/`."""
    config = plan.config
    if not plan.task.needs_preparing:
        return plan
    marks = [source.fingerprints for source in plan.inputs.values()]
    inherited = _inherited(config)
    marks.append({name: xxhash.xxh3_128_hexdigest(array.tobytes()) for name, array in sorted(inherited.items())})
    key = entry_key(marks, config.task, config.features, config.data.model_dump(exclude={"shuffle"}))
    folder = (root or RunFolder.of(config).root / "prepared") / key
    if not (folder / "done.json").exists():
        rejects = Rejects(plan.inputs.values(), config.data.max_bad_rows)
        done = config.build_task(inherited).prepare(plan.inputs, config.data, folder, rejects, run)
        (folder / "learned.safetensors").write(safetensors.numpy.save(done.learned))
        found = {"folders": done.folders, "left_out": done.left_out, "bad_rows": list(map(astuple, rejects.rows))}
        (folder / "done.json").write_json(found)
    record = (folder / "done.json").read_json()
    task = config.build_task(safetensors.numpy.load((folder / "learned.safetensors").read()))
    bad_rows = [BadRow(*fields) for fields in record["bad_rows"]]
    sources = task.open_prepared(config.data, config.seed, {name: folder / name for name in record["folders"]})
    shares = {name: check_first_rows(source) for name, source in sources.items()}
    return replace(
        plan, task=task, sources=sources, encoded_share=shares, bad_rows=bad_rows, left_out=record["left_out"]
    )


def _inherited(config: Config) -> Learned:
    """What the first weights know. A checkpoint of this run knows that too, and outlives them."""
    if not config.train.init_from:
        return {}
    return find_model(newest_checkpoint(config) or config.train.init_from).learned()
