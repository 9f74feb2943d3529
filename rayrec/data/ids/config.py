"""The keys of the `features` section that say how ids are read."""

from typing import Literal

from rayrec.settings import Settings

Spelling = Literal["canonical", "verbatim"]


class IdSettings(Settings):
    spelling: Spelling = "canonical"
    """`canonical` makes one value one id, however it was stored. `verbatim` keeps `1.10` and `1.1`, or `NULL` and a
    missing value, apart."""
    padding: Literal["auto"] | int | str | None = "auto"
    """The id that fills lists up to one length, and is left out of them; null if there is none. `auto` refuses lists
    that look padded."""
