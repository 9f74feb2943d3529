"""The model that a server answers with."""

from collections.abc import Callable, Sequence

from rayrec.config.loading import Overrides
from rayrec.inference.load import open_model
from rayrec.inference.model import Model
from rayrec.serving.service import Service
from rayrec.training.monitor import say

POLL_SECONDS = 1.0


class LiveService:
    """The `Service` of the model, and perhaps the ranker, that two names stand for.

    A request reads `current` once and finishes on that service. Nothing may keep a service longer, or its memory
    would outlive a swap.
    """

    def __init__(
        self,
        model: str,
        ranker: str | None = None,
        *,
        code: Sequence[str] = (),
        overrides: Overrides = (),
        ranker_overrides: Overrides = (),
        device: str = "cpu",
        poll_seconds: float = POLL_SECONDS,
        report: Callable[[str], None] = say,
    ) -> None:
        """Load, check and warm the models, or raise UserError. `report` is told of each swap and each refusal."""
        loaded = Model(open_model(model, overrides, code), device)
        loaded_ranker = Model(open_model(ranker, ranker_overrides, code), device) if ranker else None
        self.current = Service(loaded, loaded_ranker)
        self.current.warm()
        self.num_swaps = 0
        self.num_refusals = 0

    def start(self) -> None:
        """Begin to watch for other models."""

    def stop(self) -> None:
        """Stop watching. `current` goes on answering."""
