"""Answering requests for recommendations: retrieving the best items, and ordering them by a ranker if there is one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.formats.base import fold
from rayrec.errors import UserError, did_you_mean
from rayrec.inference.model import recommender_of
from rayrec.serving.limits import Limits
from rayrec.serving.parsing import RecommendParser, RecommendRequest, RequestRows
from rayrec.serving.requests import Answer, InputColumn, RequestError
from rayrec.serving.scorer import Scorer
from rayrec.tasks.base import PredictOptions
from rayrec.tasks.catalogue.offered import Offered

_RANKED_AT_ONCE = 2048  # rows. More are no quicker, and memory would grow with the requests that wait


class Recommendations:
    """A model that retrieves items, and perhaps a ranker that orders `num_candidates` of them."""

    def __init__(
        self, retriever: Scorer, ranker: Scorer | None, limits: Limits, num_candidates: int, ranker_item: str | None
    ) -> None:
        """Raises UserError if the ranker cannot order the model's items."""
        self._retriever = retriever
        self._ranker = ranker
        self._num_candidates = num_candidates
        self.recommender = recommender_of(retriever.model.task, "--ranker")
        self._model_columns = retriever.model.encoder.columns
        self._ranker_columns = {}
        self.ranker_item = ""
        """The ranker's column of item ids, if there is a ranker."""
        if ranker:
            self.ranker_item = _item_column_of(ranker, ranker_item or self.recommender.item_column)
            self._ranker_columns = dict(ranker.model.encoder.columns)
            del self._ranker_columns[self.ranker_item]
        history = self.recommender.history_column
        columns = self._ranker_columns | self._model_columns
        self.user_inputs = [InputColumn(name, kind) for name, kind in columns.items() if name != history]
        self._parser = RecommendParser([column.name for column in self.user_inputs], history, limits)

    def answer(self, requests: Sequence[Any]) -> list[Answer | RequestError]:
        outcomes: list[Any] = [None] * len(requests)
        parsed: dict[int, RecommendRequest] = {}
        excluded: dict[int, set[Any]] = {}
        searches: dict[Any, tuple[PredictOptions, list[int]]] = {}
        for place, request in enumerate(requests):
            try:
                parsed[place] = self._parser.parse(request)
                options, excluded[place] = self._search_for(parsed[place])
            except RequestError as error:
                outcomes[place] = error.detached()
                continue
            key = place if options.offered else options
            searches.setdefault(key, (options, []))[1].append(place)

        for options, places in searches.values():
            rows = [RequestRows(1, [_only(parsed[place].user, self._model_columns)]) for place in places]
            for place, found in zip(places, self._retriever.score(rows, options), strict=True):
                if isinstance(found, RequestError):
                    outcomes[place] = _about_the_user(found)
                else:
                    outcomes[place] = _without(found, excluded[place], self._num_retrieved(parsed[place]))

        if self._ranker:
            places = [place for place in parsed if not isinstance(outcomes[place], RequestError)]
            step = max(1, _RANKED_AT_ONCE // self._num_candidates)
            for start in range(0, len(places), step):
                self._rank(self._ranker, places[start : start + step], parsed, outcomes)
        return outcomes

    def _num_retrieved(self, request: RecommendRequest) -> int:
        return max(request.k, self._num_candidates) if self._ranker else request.k

    def _search_for(self, request: RecommendRequest) -> tuple[PredictOptions, set[Any]]:
        """The search for a request, and the ids to drop from its result. Requests with equal searches share one.

        As in `predict`, a few items are excluded by searching that much deeper.
        """
        k = self._num_retrieved(request)
        if not request.exclude:
            return PredictOptions(k, request.exclude_seen), set()
        try:
            offered = Offered.of(None, self._retriever.model.item_list(request.exclude, "exclude").items)
        except UserError as error:
            raise RequestError(str(error), column="exclude") from None
        if offered.allowed is not None:
            return PredictOptions(k, request.exclude_seen, offered), set()
        depth = k + len(offered.skipped)
        if not self._retriever.model.has_index:  # what an exact search finds first does not depend on its depth
            depth = 2 ** (depth - 1).bit_length()
        return PredictOptions(depth, request.exclude_seen), set(self.recommender.item_ids(offered.skipped).to_pylist())

    def _rank(
        self, ranker: Scorer, places: list[int], parsed: dict[int, RecommendRequest], outcomes: list[Any]
    ) -> None:
        """Replace the candidates of some requests by the best of them. The ranker's first output decides."""
        rows = []
        for place in places:
            items = outcomes[place]["items"]
            user = _only(parsed[place].user, self._ranker_columns)
            rows.append(RequestRows(len(items), None, {self.ranker_item: pa.array(items)}, user))
        for place, scored in zip(places, ranker.score(rows, PredictOptions()), strict=True):
            if isinstance(scored, RequestError):
                outcomes[place] = _about_the_user(scored)
                continue
            items, scores = outcomes[place]["items"], np.asarray(scored[ranker.outputs[0].name])
            best = np.argsort(-scores, kind="stable")[: parsed[place].k]
            outcomes[place] = {"items": [items[at] for at in best.tolist()], "scores": scores[best].tolist()}


def _item_column_of(ranker: Scorer, name: str) -> str:
    """The ranker's own spelling of its column of item ids."""
    if not pa.types.is_floating(ranker.outputs[0].type):
        raise UserError(f"A ranker gives each row a score, which a {ranker.model.config.task} model does not.")
    columns = ranker.model.encoder.columns
    if name in columns:
        return name
    if matching := [column for column in columns if fold(column) == fold(name)]:
        return matching[0]
    raise UserError(
        f"The ranker reads no column {name}, so it could not tell the candidates apart.{did_you_mean(name, columns)} "
        f"Name its column of item ids with --ranker-item. It reads {', '.join(columns)}."
    )


def _only(values: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in columns}


def _without(found: Answer, excluded: set[Any], k: int) -> Answer:
    """The first `k` of one row's items that are not `excluded`, with their scores."""
    items, scores = found["items"][0], found["scores"][0]
    if not excluded:
        return {"items": items[:k], "scores": scores[:k]}
    kept = [at for at, item in enumerate(items) if item not in excluded][:k]
    return {"items": [items[at] for at in kept], "scores": [scores[at] for at in kept]}


def _about_the_user(error: RequestError) -> RequestError:
    """An error without its row, since the caller sent none."""
    message = error.message.removeprefix(f"Row {error.row} (from 0)")
    if message != error.message:
        message = "The request" + message
    return type(error)(message, None, error.column)
