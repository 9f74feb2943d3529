"""The keys of the `features` section that say how ids are read."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from rayrec.key_policy import FREE_ON_WARM_START, FREE_WHEN_SCORING
from rayrec.settings import Settings

AUTO = "auto"


def _as_text(value: Any) -> Any:
    """YAML reads `padding: 0` as a number, and an override reads it as text. Both name the same id."""
    return str(value) if type(value) is int else value


Spelling = Literal["canonical", "verbatim"]
Padding = Annotated[str | None, BeforeValidator(_as_text)]


class IdSettings(Settings):
    """The base of the `features` sections of tasks that read ids."""

    spelling: Spelling = "canonical"
    """How values become ids. With `canonical`, a value gives the same id [however it was
    stored](features.md#one-value-is-one-id). `verbatim` keeps `1.10` and `1.1`, or `NULL` and a missing value,
    apart."""
    padding: Annotated[Padding, FREE_ON_WARM_START, FREE_WHEN_SCORING] = AUTO
    """The id with which your lists are padded to one length, so that it is dropped. null says that there is none, and
    `auto` refuses lists that look padded."""
