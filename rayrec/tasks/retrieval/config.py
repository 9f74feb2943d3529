"""The `features` section of a retrieval model."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rayrec.data.formats.base import fold
from rayrec.data.ids.config import IdSettings
from rayrec.key_policy import FREE_ON_RESUME, FREE_ON_WARM_START, FREE_WHEN_SCORING, NOT_SEARCHABLE
from rayrec.settings import ColumnNames, Settings, as_list
from rayrec.tasks.features.config import DenseFeatures, FieldConfig, with_ranged_vectors

_Cutoffs = Annotated[list[Annotated[int, Field(gt=0, le=10_000)]], BeforeValidator(as_list), Field(min_length=1)]


class TowerFeatures(Settings):
    """What a tower knows of a user or an item besides its id. The keys are those of a click model's `features`."""

    dense: DenseFeatures = DenseFeatures(columns=[])
    fields: dict[Annotated[str, Field(pattern=r"^[^.]+$")], FieldConfig] = {}
    """Id features, bags and histories, by name."""
    vectors: ColumnNames = []
    """The columns that hold vectors, so that `NAME[3]` means one element. A column that is used with a range, as in
    `NAME[0..3]`, need not be listed."""
    transforms: Annotated[list[str], BeforeValidator(as_list)] = []
    """The names of [your own transforms](plugins.md#a-transform), which compute columns from others."""

    @model_validator(mode="before")
    @classmethod
    def _with_vectors(cls, given: Any) -> Any:
        return with_ranged_vectors(given)

    @field_validator("dense", mode="before")
    @classmethod
    def _without_default_columns(cls, given: Any) -> Any:
        return {"columns": []} | given if isinstance(given, dict) else given


class RetrievalFeatures(IdSettings):
    """The columns that a retrieval model reads. A row says that a user had to do with an item."""

    user: Annotated[str, FREE_ON_WARM_START, FREE_WHEN_SCORING] = "user"
    """The column of the user's id."""
    item: Annotated[str, FREE_ON_WARM_START, FREE_WHEN_SCORING] = "item"
    """The column of the item's id."""
    history: Annotated[str, FREE_ON_RESUME, FREE_ON_WARM_START, FREE_WHEN_SCORING, NOT_SEARCHABLE] = "history"
    """A column of lists of items that rows may have for `predict`. They join the items that the user had in
    training."""
    time: Annotated[str | None, FREE_ON_WARM_START] = None
    """The column of dates or Unix times for `data.valid=last:` and `after:`. `leave-one-out` uses it too."""
    k: Annotated[_Cutoffs, FREE_ON_WARM_START, FREE_WHEN_SCORING, NOT_SEARCHABLE] = [20]
    """The cutoffs of recall, NDCG and coverage."""
    user_features: TowerFeatures = TowerFeatures()
    item_features: TowerFeatures = TowerFeatures()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({fold(self.user), fold(self.item), fold(self.history)}) < 3:
            raise ValueError("user, item and history must name three different columns")
        return self
