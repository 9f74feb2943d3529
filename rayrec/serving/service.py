"""One loaded model, with its optional ranker, answering decoded requests."""

from collections.abc import Sequence
from typing import Any

from rayrec.data.digest import digest
from rayrec.errors import UserError
from rayrec.inference.model import Model
from rayrec.profiles.window import DriftWindow
from rayrec.serving.limits import Limits
from rayrec.serving.parsing import PredictParser, RequestRows, Search
from rayrec.serving.recommending import Recommendations
from rayrec.serving.requests import Answer, InputColumn, RequestError
from rayrec.serving.scorer import Scorer
from rayrec.serving.warming import warm_predict, warm_recommend
from rayrec.tasks.base import PredictOptions

DEFAULT_CANDIDATES = 500


class Service:
    """Answers lists of requests, each with its answer or its own error. One thread at a time may call it.

    The requests of a list are scored together. That changes an answer only as the size of a batch does in `predict`,
    which is by the rounding of float32.
    """

    def __init__(
        self,
        model: Model,
        ranker: Model | None = None,
        limits: Limits | None = None,
        candidates: int = DEFAULT_CANDIDATES,
        ranker_item: str | None = None,
    ) -> None:
        """Raises UserError if the two models do not fit. It checks the `limits` on rows, lists and K.

        The `ranker` orders `candidates` items for each request. `ranker_item` names its column of item ids, where that
        is called otherwise than the model's.
        """
        limits = limits or Limits()
        self.model = model
        self.ranker = ranker
        self.version = "+".join(version_of(each) for each in (model, ranker) if each)
        """ASCII text that names the weights, wherever they are stored."""
        self.inputs = [InputColumn(*column) for column in model.encoder.columns.items()]
        """The columns of `predict`."""
        self._scorer = Scorer(model, limits)
        self._ranking_scorer = Scorer(ranker, limits) if ranker else None
        self.outputs = self._scorer.outputs
        """The columns that `predict` gives."""
        self._parser = PredictParser(model.encoder.columns, model.task.recommends, limits)
        self._recommendations = None
        if ranker or model.task.recommender():
            self._recommendations = Recommendations(self._scorer, self._ranking_scorer, limits, candidates, ranker_item)
        self.recommends = self._recommendations is not None
        """Whether `recommend` applies, and the options of `predict`."""
        self.user_inputs = self._recommendations.user_inputs if self._recommendations else []
        """The columns of `user` in `recommend`: those of the model and of the ranker."""
        self.window = DriftWindow.of(model.snapshot, model.task)
        """The model's recent rows, if it has a profile to compare them with."""
        self.ranker_window = DriftWindow.of(ranker.snapshot, ranker.task) if ranker else None
        self._feed_windows(True)

    def warm(self) -> None:
        """Do all that a first request would wait for. Raises UserError if a model gives no finite scores."""
        for model in filter(None, (self.model, self.ranker)):
            model.page_in_tables()
        self._feed_windows(False)
        try:
            warm_predict(self)
            if self._recommendations:
                self.model.warn_of_unused_index()
                warm_recommend(self, self._recommendations.recommender, self._recommendations.ranker_item)
        finally:
            self._feed_windows(True)

    def predict(self, requests: Sequence[Any]) -> list[Answer | RequestError]:
        """Score the rows of each request, which is any decoded JSON. It should be an object with these keys:

        - `rows`, a list of objects, or else `columns`, an object of equally long lists or one-dimensional arrays;
        - optionally `user`, an object of the columns that all the rows share;
        - optionally `k` and `exclude_seen`, if the model recommends.
        """
        outcomes: list[Any] = [None] * len(requests)
        by_search: dict[Search, dict[int, RequestRows]] = {}
        for place, request in enumerate(requests):
            try:
                rows, search = self._parser.parse(request)
            except RequestError as error:
                outcomes[place] = error.detached()
            else:
                by_search.setdefault(search, {})[place] = rows
        for search, by_place in by_search.items():
            scored = self._scorer.score(list(by_place.values()), PredictOptions(search.k, search.exclude_seen))
            for place, outcome in zip(by_place, scored, strict=True):
                outcomes[place] = outcome
        return outcomes

    def recommend(self, requests: Sequence[Any]) -> list[Answer | RequestError]:
        """The best `items` and their `scores` for each request, which is any decoded JSON.

        It should be an object with any of the keys `user`, `items`, `k`, `exclude` and `exclude_seen`.
        """
        if self._recommendations is None:
            raise UserError("Only session and retrieval models recommend.")
        return self._recommendations.answer(requests)

    def _feed_windows(self, is_on: bool) -> None:
        self._scorer.window = self.window if is_on else None
        if self._ranking_scorer:
            self._ranking_scorer.window = self.ranker_window if is_on else None


def version_of(model: Model) -> str:
    """The step of training that a model was kept at, and a digest of its weights."""
    files = model.snapshot.manifest["files"].values()
    checksums = sorted(entry["checksum"] for entry in files if entry["role"] == "weights")
    return f"step{model.snapshot.state['step']}-{digest(checksums)[:12]}"
