"""A trained model, ready to score rows."""

import copy
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar

import numba
import numpy as np
import pyarrow as pa
import torch

from rayrec.checkpoints.free_memory import FreeMemory
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.joins.encoder import JoiningEncoder
from rayrec.data.raw_rows import RawRows
from rayrec.data.rows import Encoder, Problem, Rows, concat_rows, count_rows, slice_rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import EmbeddingLookup
from rayrec.errors import UserError
from rayrec.inference.dict_rows import DictReader
from rayrec.inference.frames import list_as_arrow, wanted_columns
from rayrec.inference.index.stored import IndexReport, find_index, model_key
from rayrec.inference.item_lists import ItemList, Items, looked_up
from rayrec.inference.kept_columns import ALL, Keep, after_kept, column_names, kept_of, names_in, with_id_column
from rayrec.inference.network import network_on, open_network, scoring_device
from rayrec.inference.vectors import described_item_table, item_tables, query_table
from rayrec.profiles.lost import LostFeatures
from rayrec.runtime.out_of_memory import LOADING, SCORING, explaining_lack_of_memory
from rayrec.tasks.base import PredictOptions, Task
from rayrec.tasks.catalogue.approximate import ApproximateSearch
from rayrec.tasks.catalogue.offered import ItemSet, Offered
from rayrec.tasks.catalogue.recommender import Recommender
from rayrec.tasks.export import Graph
from rayrec.tasks.network import Network

T = TypeVar("T")
M = TypeVar("M", bound="Model")
_FEW_ROWS = 1024  # waking a second thread would take longer than the kernels
_opening_index = threading.Lock()
_gpu_turn = threading.Lock()  # one batch at a time, so that a GPU's memory need not grow with the threads


Score = Callable[["Model", Rows], pa.Table]
"""Makes a row of output for each encoded row."""


class TableScoring(NamedTuple):
    """What is to be made of a table's rows."""

    score: Score
    keep: Sequence[str]
    id_columns: Sequence[str] = ()
    """The first of these that the table has is kept too."""
    of_items: bool = False
    """Whether the rows describe items, and are not those that `predict` takes."""


def checked_options(task: Task, top_k: int | None, exclude_seen: bool, exact: bool = False) -> PredictOptions:
    """The options of `predict`, if they apply to this task."""
    if (top_k is not None or exclude_seen) and not task.recommends:
        raise UserError("--top-k and --exclude-seen are for session models, and others that recommend items.")
    if top_k is not None and top_k < 1:
        raise UserError("--top-k should be at least 1.")
    return PredictOptions(top_k, exclude_seen, exact=exact)


def recommender_of(task: Task, what: str) -> Recommender:
    """The task's items and queries as vectors, or a refusal of `what` needs them."""
    if recommender := task.recommender():
        return recommender
    raise UserError(f"{what} is for session and retrieval models, which have a vector for each item.")


class Model:
    """A trained model. Its copies and pickles give the same scores, in this process or another."""

    def __init__(self, snapshot: Snapshot, device: str = "cpu", mmap: bool | None = None) -> None:
        self.snapshot = snapshot
        self.config = snapshot.config
        self.task = snapshot.build_task()
        self.encoder = self.task.inputs.encoder("predict")
        with explaining_lack_of_memory(LOADING):
            self.network = open_network(snapshot, self.task, ProcessGroup(device=scoring_device(device)), mmap)
        self._wanted = self.encoder.columns
        self._dict_reader = DictReader(self._wanted)
        self._lost_features = LostFeatures(snapshot, self.task.inputs.watched())
        self._search: ApproximateSearch | None = None
        self._index_report: IndexReport | None = None
        self._why_exact: str | None = None
        self._has_opened_index = False

    @property
    def device(self) -> torch.device:
        """Where the dense part computes. The tables are always on the host."""
        return self.network.group.device

    @property
    def index(self) -> IndexReport | None:
        """What was measured when the model's approximate index was built. None if it has none that can be used here."""
        self.open_index()
        return self._index_report

    @property
    def has_index(self) -> bool:
        """Whether searches are approximate, unless they ask to be exact."""
        self.open_index()
        return self._search is not None

    def open_index(self) -> None:
        """Read the index, if the model has one. Otherwise the first approximate search does."""
        if self._has_opened_index:
            return
        with _opening_index:
            if not self._has_opened_index:
                index, self._index_report, self._why_exact = find_index(self.snapshot, self.task)
                self._search = ApproximateSearch(index) if index else None
                self._has_opened_index = True

    def warn_of_unused_index(self) -> None:
        """Open the index, and say once why searches are exact if the model has one that cannot be used."""
        self.open_index()
        if why_exact := self._why_exact:
            self._why_exact = None
            warnings.warn(why_exact, stacklevel=3)

    def page_in_tables(self) -> None:
        """Read mapped tables now, and not a page at a time as they are used, if they fit in half of free memory."""
        if 2 * self.snapshot.weight_bytes() <= FreeMemory.here().in_container:
            for rows in self.network.tables.collections.values():
                rows.page_in()

    def on_cpu(self) -> Self:
        """A copy that computes on the CPU, and shares this model's tables."""
        return _assembled(type(self), self._state() | {"network": self._network_on_host()})

    def __copy__(self) -> Self:
        return _assembled(type(self), self._state())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return _assembled(type(self), copy.deepcopy(self._state(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model with its plug-ins' code.

        The tables, side tables too, are left to the caller's pickler, which may pass large arrays without copying them.
        A model on a GPU travels in host memory, and goes to a GPU again if the process that unpickles it has one.
        """
        from rayrec.inference.pickling import dumps_with_code

        network = self._network_on_host()
        dense_network = copy.copy(network)
        dense_network.tables = None
        device = "cpu" if self.device.type == "cpu" else "auto"
        if isinstance(self.encoder, JoiningEncoder):
            self.encoder.loaded()
        without_tables, buffers = dumps_with_code(self._state() | {"network": dense_network})
        return _unpickled, (without_tables, network.tables, device, type(self), buffers)

    def predict(
        self,
        table: Any,
        top_k: int | None = None,
        exclude_seen: bool = False,
        *,
        keep: Keep = (),
        allow_items: "Items | None" = None,
        exclude_items: "Items | None" = None,
        exact: bool = False,
    ) -> Any:
        """One row of predictions for each row of `table`: Arrow, pandas, Polars, a dict of columns or a list of dicts.

        They come after the input columns that `keep` names, where `*` stands for all. A model that recommends gives
        the `top_k` (20) items that are among `allow_items`, not among `exclude_items` and, with `exclude_seen`, new to
        the session or user. `exact` searches all items even if the model has an index.
        """
        options = checked_options(self.task, top_k, exclude_seen, exact)
        if allow_items is not None or exclude_items is not None:
            lists = self._item_set(allow_items, "allow_items"), self._item_set(exclude_items, "exclude_items")
            options = options._replace(offered=Offered.of(*lists))
        if not exact:
            self.warn_of_unused_index()
        return self._apply(table, TableScoring(partial(Model.predict_rows, options=options), column_names(keep)))

    def embed(self, table: Any = None, *, items: bool = False, keep: Keep = ()) -> Any:
        """The `vector` of each row of `table`, which is as for `predict`, or with `items` those of all items.

        A query's dot products with the items' vectors rank them as `predict` does. A row that is not `known` has zeros.
        With both arguments, each row of `table` describes an item, which may be new.
        """
        check_what_to_embed(table is not None, items, column_names(keep))
        if table is None:
            return pa.concat_tables(self.item_tables())
        score, id_columns = embedding_of_rows(self.task, items)
        return self._apply(table, TableScoring(score, column_names(keep), id_columns, items))

    def item_list(self, ids: Items, name: str = "The list") -> ItemList:
        """Look item ids up once, for any number of calls of `predict`. Its `num_unknown` counts the unknown ones."""
        return looked_up(ids, recommender_of(self.task, "A list of items"), name, self._key)

    def score_table(self, table: Any, scoring: TableScoring) -> pa.Table:
        """The output for rows in memory."""
        score, keep, id_columns, of_items = scoring
        table = _without_polars(table)
        rows = self._encoded(table, of_items)
        self._lost_features.check(rows)
        scored = score(self, rows)
        if id_columns:
            keep = with_id_column(keep, id_columns, names_in(table))
        if not keep:
            return scored
        kept = kept_of(table, keep)
        if kept.num_columns and len(kept) != len(scored):
            raise UserError(f"The kept columns have {len(kept):,} rows, but the others {len(scored):,}.")
        return after_kept(kept, scored, ALL in keep)

    def onnx_inputs(self, table: Any) -> dict[str, np.ndarray]:
        """The rows of `table` as the inputs of this model's exported graph."""
        return self._graph.inputs(self._encoded(_without_polars(table)))

    def encode_raw(self, raw: RawRows) -> tuple[Rows, list[Problem]]:
        """A caller's values as the rows that `predict_rows` takes, and the cells that could not be used."""
        encoder = self.encoder
        return encoder.encode_raw(raw) if hasattr(encoder, "encode_raw") else encoder.encode(raw.table(self._wanted))

    def predict_rows(self, rows: Rows, options: PredictOptions) -> pa.Table:
        """The predictions for rows that are encoded already."""
        return pa.concat_tables(map(pa.table, self.predict_batches(rows, options)))

    def predict_batches(self, rows: Rows, options: PredictOptions) -> list[dict[str, pa.Array | np.ndarray]]:
        """`predict_rows`, as the columns that the task gives for each batch."""
        if not options.exact:
            self.open_index()
            options = options._replace(approximate=self._search)
        return self._in_batches(partial(self.task.predict, options=options), rows)

    def embed_rows(self, rows: Rows) -> pa.Table:
        """The query vectors of rows that are encoded already."""
        return pa.concat_tables(self._in_batches(partial(query_table, recommender_of(self.task, "embed")), rows))

    def embed_item_rows(self, rows: Rows) -> pa.Table:
        """The vectors of rows that the task's `item_encoder` has encoded."""
        embed = partial(described_item_table, recommender_of(self.task, "embed"))
        return pa.concat_tables(self._in_batches(embed, rows))

    def item_tables(self) -> Iterator[pa.Table]:
        """The ids and vectors of all items, a block at a time."""
        return item_tables(recommender_of(self.task, "embed"), self.network)

    def evaluate_rows(self, rows: Rows) -> Rows:
        """What the task's `eval_step` gives for encoded, labelled rows."""
        return concat_rows(self._in_batches(self.task.eval_step, rows))

    def export_graph(self, options: PredictOptions) -> Graph:
        graph = self.task.export_graph(self._network_on_host(), options)
        if graph is None:
            raise UserError(f"A {self.config.task} model cannot be exported: its task defines no export graph.")
        return graph

    @cached_property
    def _graph(self) -> Graph:
        return self.export_graph(PredictOptions())

    @cached_property
    def _key(self) -> str:
        return model_key(self.snapshot, self.task)

    def _apply(self, table: Any, scoring: TableScoring) -> Any:
        """`score_table`, for a subclass to extend to further kinds of table."""
        return self.score_table(table, scoring)

    def _item_set(self, ids: "Items | None", name: str) -> ItemSet | None:
        """The items of an argument. Unknown ids are warned of, unless the caller has had their count already."""
        if ids is None:
            return None
        found = self.item_list(ids, name)
        if found.num_unknown and found is not ids:
            warnings.warn(f"{name}: the model does not know {found.num_unknown:,} of the ids.", stacklevel=3)
        return found.items

    def _network_on_host(self) -> Network:
        return network_on(torch.device("cpu"), self.network, self.config, self.task)

    def _state(self) -> dict[str, Any]:
        """The attributes but for the export graph, which is made again on demand."""
        return {name: value for name, value in vars(self).items() if name != "_graph"}

    @cached_property
    def _item_encoder(self) -> Encoder:
        encoder = self.task.inputs.item_encoder()
        assert encoder
        return encoder

    def _encoded(self, table: Any, of_items: bool = False) -> Rows:
        if isinstance(table, list) and not of_items:
            rows, problems = self.encode_raw(RawRows(len(table), self._dict_reader.columns(table), {}, list_as_arrow))
        else:
            encoder = self._item_encoder if of_items else self.encoder
            optional = [*self.config.data.optional_columns, *self.task.inputs.optional_columns]
            wanted = encoder.columns if of_items else self._wanted
            rows, problems = encoder.encode(wanted_columns(table, wanted, optional))
        if problems:
            row, column, reason = min(problems)
            raise UserError(f"Row {row} (from 0), column {column}: {reason}.")
        return rows

    @explaining_lack_of_memory(SCORING)
    def _in_batches(self, score: Callable[[Network, Rows], T], rows: Rows) -> list[T]:
        """What `score` gives for each batch of the rows. Without rows, there is one empty batch."""
        size = self.config.eval.batch_size
        count = count_rows(rows)
        turn = nullcontext() if self.device.type == "cpu" else _gpu_turn
        with turn, torch.no_grad(), _kernel_threads(1 if count < _FEW_ROWS else torch.get_num_threads()):
            return [score(self.network, slice_rows(rows, start, start + size)) for start in range(0, count or 1, size)]


def embedding_of_rows(task: Task, of_items: bool) -> tuple[Score, Sequence[str]]:
    """What embeds rows of queries or of items, and the names that their column of ids may have."""
    recommender = recommender_of(task, "embed")
    if not of_items:
        return Model.embed_rows, recommender.query_columns
    if task.inputs.item_encoder() is None:
        raise UserError("This model knows items only by their ids. For all of those, give --items without any data.")
    return Model.embed_item_rows, [recommender.item_column]


def check_what_to_embed(has_rows: bool, items: bool, keep: Sequence[str]) -> None:
    """Refuse arguments of `embed` that ask for nothing, or do not go together."""
    if not has_rows and not items:
        raise UserError("Say what to embed: --items, or the data of some sessions or users.")
    if keep and not has_rows:
        raise UserError("--keep copies columns of the data, and there is none.")


def _without_polars(table: Any) -> Any:
    """A Polars frame as an Arrow table, a lazy one after it is computed, and anything else as it is."""
    polars = sys.modules.get("polars")  # whoever has a frame has imported it
    if polars and isinstance(table, polars.LazyFrame):
        table = table.collect()
    return table.to_arrow() if polars and isinstance(table, polars.DataFrame) else table


def _assembled(kind: type[M], state: dict[str, Any]) -> M:
    model = kind.__new__(kind)
    vars(model).update(state)
    return model


def _unpickled(
    without_tables: bytes,
    tables: EmbeddingLookup,
    device: str = "cpu",
    kind: type[Model] = Model,
    buffers: Sequence[np.ndarray] = (),
) -> Model:
    from rayrec.inference.pickling import loads_with_code

    model = _assembled(kind, loads_with_code(without_tables, buffers))
    model.network.tables = tables
    model.network = network_on(scoring_device(device), model.network, model.config, model.task)
    return model


@contextmanager
def _kernel_threads(count: int) -> Iterator[None]:
    """Limit the threads of numba's kernels, for the calling thread alone."""
    torch_threads = torch.get_num_threads()
    before = numba.get_num_threads()
    if torch.get_num_threads() != torch_threads:  # numba has just started, and set OpenMP to all cores
        torch.set_num_threads(torch_threads)
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    try:
        yield
    finally:
        numba.set_num_threads(before)
