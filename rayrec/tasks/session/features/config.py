"""The `features` section of a session model."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from rayrec.data.ids.config import IdSettings
from rayrec.settings import Settings, as_list


class EventColumns(Settings):
    session: str | None = None
    """An event log's column of sessions. By default `session_id` or `session`, in any spelling."""
    item: str | None = None
    """By default `item_id` or `item`."""
    time: str | None = None
    """ISO 8601 dates or times, or Unix times. By default the finest of `timestamp`, `time`, `date` and their kin."""
    time_format: str | None = None
    """For other spellings of the time, a `strptime` format such as `%d/%m/%Y`."""
    order: str | None = None
    """A number or time that orders a session's clicks. By default `timeframe` if there is one, else the time."""
    finest_time: bool = True
    """Whether a date gives way to a column of exact times, or is joined with the time of day."""
    min_item_clicks: PositiveInt = 5
    """Rarer items are removed from a training log."""
    min_session_clicks: Annotated[int, Field(ge=2)] = 2
    """Shorter sessions are dropped from a training log, before and after rare items are removed."""


class SessionFeatures(IdSettings):
    layout: Literal["auto", "events", "sessions"] = "auto"
    """Whether a row is one click or one session. By default the first file shows it."""
    items: str = "items"
    """The column of items, where a table has one session a row."""
    events: EventColumns = EventColumns()
    max_length: Annotated[PositiveInt, Field(le=1000)] = 70
    """A model sees at most this many of the latest clicks."""
    max_items: PositiveInt | None = None
    """Refuse training data with more distinct items than this, each of which takes memory and time."""
    k: Annotated[list[PositiveInt], BeforeValidator(as_list), Field(min_length=1)] = [20]
    """The cut-offs of the metrics. The hit rate at the first chooses the model."""
