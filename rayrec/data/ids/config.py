"""The keys of the `features` section that say how ids are read."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from rayrec.settings import Settings

AUTO = "auto"


def _as_text(value: Any) -> Any:
    """YAML reads `padding: 0` as a number, and an override reads it as text. Both name the same id."""
    return str(value) if type(value) is int else value


Spelling = Literal["canonical", "verbatim"]
Padding = Annotated[str | None, BeforeValidator(_as_text)]


class IdSettings(Settings):
    spelling: Spelling = "canonical"
    """`canonical` makes one value one id, however it was stored. `verbatim` keeps `1.10` and `1.1`, or `NULL` and a
    missing value, apart."""
    padding: Padding = AUTO
    """The id that fills lists up to one length, and is left out of them; null if there is none. `auto` refuses lists
    that look padded."""
