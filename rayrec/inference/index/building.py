"""Building a stored model's index, and measuring it on real queries."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import torch

from rayrec.checkpoints.manifest import Damaged
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.config import DataConfig, Role
from rayrec.data.passes import chunks_of
from rayrec.data.rejects import Rejects
from rayrec.data.rows import count_rows, take_rows
from rayrec.data.source import Source
from rayrec.errors import UserError
from rayrec.inference.files import open_files
from rayrec.inference.index import stored
from rayrec.inference.index.effort import Trial
from rayrec.inference.index.quantized import QuantizedIndex, has_library, library, sample_size
from rayrec.inference.index.stored import IndexReport
from rayrec.inference.model import Model, recommender_of
from rayrec.runtime.process import computing
from rayrec.storage import Location
from rayrec.tasks.catalogue.recommender import Recommender
from rayrec.tasks.catalogue.search import Catalogue

_ROLES: tuple[Role, ...] = ("valid", "train")
_NUM_QUERIES = 2048  # half of them shape the codes, and the rest choose and check the effort
_FEWEST_QUERIES = 100
_MOST_GROUPS = 8
_CHUNKS_PER_GROUP = 16
_ITEMS_AT_ONCE = 2**16


def build_index(snapshot: Snapshot, inputs: Sequence[str] = ()) -> IndexReport:
    """Build and store a model's index. It is measured on the queries in `inputs`, by default on those of its run."""
    library()
    model = Model(snapshot)
    recommender = recommender_of(model.task, "An index")
    num_items = recommender.num_items
    if num_items < stored.INDEXED_FROM:
        raise UserError(
            f"This model's {num_items:,} items need no index. Fewer than {stored.INDEXED_FROM:,} are searched exactly."
        )
    with computing(), torch.no_grad():
        queries = _sample_queries(model, recommender, inputs)
        shaping, choosing, checking = queries.tensor_split([len(queries) // 2, 5 * len(queries) // 8])
        catalogue = replace(recommender.catalogue(model.network), kept=None)
        sample = _vectors(catalogue, _sample_items(recommender.popularity.counts))
        blocks = (np.arange(at, min(at + _ITEMS_AT_ONCE, num_items)) for at in range(0, num_items, _ITEMS_AT_ONCE))
        index = QuantizedIndex.fit(num_items, sample, shaping.numpy(), (_vectors(catalogue, one) for one in blocks))
        chosen = Trial(catalogue, index, choosing).raised_until_enough()
        check = Trial(catalogue, index, checking)
        measured = check.raised_until_enough(chosen.effort)
        score_error = round(check.score_error(measured.effort), 4) if recommender.gives_probabilities else None
    report = IndexReport(
        items=num_items,
        recall=round(measured.recall, 4),
        queries=len(checking),
        score_error=score_error,
        cells=measured.effort.cells,
        shortlist=measured.effort.shortlist,
        used=measured.is_enough,
    )
    stored.write_index(snapshot, model.task, index, report)
    return report


def index_after_training(snapshot: Snapshot, say: Callable[[str], None]) -> None:
    """Give a run's model the index that it needs, if any. The run is over, so a failure here is only reported."""
    task = snapshot.build_task()
    recommender = task.recommender()
    if recommender is None or recommender.num_items < stored.INDEXED_FROM:
        return
    try:
        found = stored.StoredIndex()
        with suppress(Damaged):
            stored.delete_stale_index(snapshot, task)
            found = stored.find_index(snapshot, task)
        if found.report:
            say(stored.describe(found.report))
        elif has_library():
            say(f"The model is saved. Building an index of its {recommender.num_items:,} items.")
            say(stored.describe(build_index(snapshot)))
        else:
            say(f"The model has no approximate index, which needs faiss. {stored.INSTALL}")
    except (UserError, OSError, MemoryError, RuntimeError) as error:  # faiss and torch raise the last
        say(f"The model is whole, but has no index, so its search is exact. {error}")


def _vectors(catalogue: Catalogue, items: np.ndarray) -> np.ndarray:
    parts = np.array_split(items, -(-len(items) // _ITEMS_AT_ONCE))
    return np.concatenate([catalogue.vectors_of(part).numpy() for part in parts])


def _sample_items(counts: np.ndarray) -> np.ndarray:
    """Items to fit the index to. Half are drawn by popularity, since popular ones make up much of any top."""
    chances = counts / max(1, counts.sum()) + 1 / len(counts)
    keys = np.random.default_rng(0).exponential(size=len(counts)) / chances
    size = sample_size(len(counts))
    return np.sort(np.argpartition(keys, size - 1)[:size])


def _sample_queries(model: Model, recommender: Recommender, inputs: Sequence[str]) -> torch.Tensor:
    """The distinct vectors of some real queries, in random order."""
    random = np.random.default_rng(0)
    parts: list[np.ndarray] = []
    vectors = np.zeros((0, 0), np.float32)
    with closing(_query_sources(model, recommender, inputs)) as sources:
        for source in sources:
            parts += _query_vectors(model, recommender, source, random)
            vectors = np.unique(np.concatenate(parts), axis=0) if parts else vectors
            if len(vectors) >= _NUM_QUERIES:
                break
    if len(vectors) < _FEWEST_QUERIES:
        raise UserError(
            f"Measuring an index takes at least {_FEWEST_QUERIES} different queries that the model knows, and there "
            f"are {len(vectors)}. Give it more, as in: rayrec index {model.snapshot.folder} DATA"
        )
    return torch.from_numpy(random.permutation(vectors)[:_NUM_QUERIES])


def _query_sources(model: Model, recommender: Recommender, inputs: Sequence[str]) -> Generator[Source, None, None]:
    """The `inputs`, or else the run's validation data and then, to make up a shortfall, its training data."""
    data = model.config.data
    if not inputs and recommender.prepares_queries and (prepared := _prepared_folder(model.snapshot)):
        folders = [prepared / role for role in _ROLES if (prepared / role).children()]
        yield from (Source([str(folder)], model.encoder, DataConfig()) for folder in folders)
        return
    for names in [inputs] if inputs else [data.inputs[role] for role in _ROLES if role in data.inputs]:
        with open_files(model.task, "predict", names, data) as opened:
            yield opened.source


def _query_vectors(
    model: Model, recommender: Recommender, source: Source, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """The vectors of rows from all over the source, of which only a bounded part is read."""
    rejects = Rejects([source], source.config.max_bad_rows)
    groups = source.replace(seed=0).groups(0)[:_MOST_GROUPS]
    chunks = list(chain.from_iterable(islice(chunks_of(group), _CHUNKS_PER_GROUP) for group in groups))
    for chunk in chunks:
        encoded = chunk.encode()
        rejects.add(encoded.bad_rows)
        # More than are needed, since some are unknown or alike.
        chosen = random.permutation(count_rows(encoded.rows))[: 4 * _NUM_QUERIES // len(chunks)]
        vectors = recommender.queries(model.network, take_rows(encoded.rows, chosen)).vectors.numpy()
        yield vectors[np.isfinite(vectors).all(1)]


def _prepared_folder(snapshot: Snapshot) -> Location | None:
    """The files that the model's run prepared, if they are still beside it."""
    prepared = snapshot.run_root / "prepared"
    with suppress(OSError, ValueError, KeyError, TypeError):
        folder = prepared / (prepared / "used.json").read_json()["folder"]
        return folder if folder.children() else None
    return None
