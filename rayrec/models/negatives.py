"""The settings of a softmax over a catalogue, which a model's section inherits."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from rayrec.key_policy import FREE_ON_WARM_START
from rayrec.settings import Settings

SMALL_CATALOGUE = 50_000
_DEFAULT_NEGATIVES = 4096


class NegativesConfig(Settings):
    """Against which items training ranks a target."""

    name: str = ""  # declared here so that it stays the first key of a model's section
    negatives: Annotated[NonNegativeInt | Literal["auto"], FREE_ON_WARM_START] = "auto"
    """Training ranks a target against this many random items, which a batch shares. 0 is the softmax over all items.
    `auto` takes all items if there are at most 50,000, and otherwise 4,096."""
    popular_negatives: Annotated[float, Field(ge=0, lt=1), FREE_ON_WARM_START] = 0.5
    """The share of the negatives that are drawn by popularity, as in-batch negatives are. The rest are uniform."""

    def num_negatives(self, num_items: int) -> int:
        """How many negatives a step draws, or 0 if it takes all items."""
        if self.negatives == "auto":
            return 0 if num_items <= SMALL_CATALOGUE else _DEFAULT_NEGATIVES
        return self.negatives if self.negatives < num_items else 0
