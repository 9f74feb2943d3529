"""The `features` section of a session model."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from rayrec.data.ids.config import IdSettings
from rayrec.key_policy import FREE_ON_WARM_START, FREE_WHEN_SCORING
from rayrec.settings import ColumnNames, Settings, as_list


def _as_texts(value: Any) -> Any:
    """A list whose whole numbers are text, since YAML reads the type 1 as a number."""
    return [str(each) if type(each) is int else each for each in as_list(value)]


class EventColumns(Settings):
    """The `features.events` section: how a log with one click a row is read and filtered."""

    session: str | None = None
    """An event log's column of sessions. By default it is `session_id` or `session`, or else `user_id` or `user`,
    in any spelling."""
    item: str | None = None
    """The column of items. By default it is `item_id` or `item`."""
    time: str | None = None
    """The column of ISO 8601 dates or times, or of Unix times. By default it is the finest of `timestamp`, `time`,
    `date` and their kin."""
    time_format: str | None = None
    """A `strptime` format, such as `%d/%m/%Y`, for other spellings of the time."""
    order: str | None = None
    """A column of numbers or times that orders a session's clicks. By default it is `timeframe` if there is one, and
    otherwise the time."""
    type: str | None = None
    """The column of `features.event_types`. By default it is `event_type`, `event`, `type` or `action`."""
    finest_time: bool = True
    """Whether a date gives way to a column of exact times, or is joined with the time of day."""
    min_item_clicks: PositiveInt = 5
    """Items with fewer clicks than this are removed from a training log."""
    min_session_clicks: Annotated[int, Field(ge=2)] = 2
    """Sessions with fewer clicks than this are dropped from a training log, before and after rare items are removed."""


class SessionFeatures(IdSettings):
    """How sessions are read, and how much of them a model sees."""

    layout: Annotated[Literal["auto", "events", "sessions"], FREE_ON_WARM_START, FREE_WHEN_SCORING] = "auto"
    """Whether a row is one click or one session. By default the first file shows it."""
    items: Annotated[str, FREE_ON_WARM_START, FREE_WHEN_SCORING] = "items"
    """The column of items, where a table has one session a row."""
    events: Annotated[EventColumns, FREE_ON_WARM_START, FREE_WHEN_SCORING] = EventColumns()
    max_length: Annotated[PositiveInt, Field(le=1000)] = 70
    """A model sees at most this many of the latest clicks."""
    time_gaps: bool = False
    """Whether SASRec or HSTU sees how long before each click the previous one was. A table of sessions then needs a
    column of lists named `times`."""
    event_types: Annotated[list[str], BeforeValidator(_as_texts), Field(max_length=1000)] = []
    """The types of event that SASRec or HSTU tells apart, as in `[view, cart, buy]`. A table of sessions then needs a
    column of lists named `types`."""
    item_features: ColumnNames = []
    """Columns of `data.joins` that describe an item, such as its brand or tags. A cell is a category, a list of them
    or several joined by `|`. Each category has a vector, which is added to those of its items."""
    exclude_seen: Annotated[bool, FREE_ON_WARM_START, FREE_WHEN_SCORING] = False
    """Whether a session's earlier items are never offered again. Training, metrics and recommendations then all leave
    them out."""
    evaluate_on: Annotated[Literal["every", "last"], FREE_ON_WARM_START, FREE_WHEN_SCORING] = "every"
    """Whether metrics rank every click of a session after its first, or only its last."""
    max_items: Annotated[PositiveInt | None, FREE_ON_WARM_START] = None
    """Training data with more distinct items than this is refused, since each item takes memory and time."""
    k: Annotated[list[PositiveInt], BeforeValidator(as_list), Field(min_length=1), FREE_ON_WARM_START] = [20]
    """The cut-offs of the metrics. The hit rate at the first chooses the model."""
