"""Two towers, as in "Sampling-Bias-Corrected Neural Modeling for Large Corpus Item Recommendations" (Yi et al., 2019).

It deviates from the paper in three ways. A tower adds what it makes of its features to the id's vector, which so passes
through no layer. A history is pooled from the outputs of the item tower. And a logit has a fixed term for the item's
popularity, which leaves the directions free to stand for taste.
"""

from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from rayrec.key_policy import FREE_ON_WARM_START
from rayrec.models.click import Widths
from rayrec.models.mlp import MLP
from rayrec.models.negatives import NegativesConfig
from rayrec.ops.unit_rows import unit_rows
from rayrec.settings import Dropout


class TwoTowerConfig(NegativesConfig):
    """The `model` section of `two_tower`."""

    name: Literal["two_tower"] = "two_tower"
    dim: Annotated[PositiveInt, Field(le=4096)] = 128
    """The width of the towers' outputs, and of the vectors of ids. Those of features are `embeddings.dim` wide."""
    mlp: Widths = [128]
    """The hidden layers through which a tower's features pass. With none, a tower is linear in them."""
    init: Annotated[Literal["random", "cooccurrence"], FREE_ON_WARM_START] = "random"
    """How the items' own vectors start. With `cooccurrence`, items that share users start out alike, so that a short
    run gets much further."""
    user_ids: bool = False
    """Whether each user has a vector of their own. Otherwise a user is known by history and features alone."""
    scale: Annotated[PositiveFloat, FREE_ON_WARM_START] = 9
    """The factor by which the cosine of the towers' outputs is multiplied in a score."""
    popularity: Annotated[NonNegativeFloat, FREE_ON_WARM_START] = 0.5
    """A score also includes this factor times the logarithm of the number of users who had the item in training."""
    history_share: Annotated[float, Field(ge=0, lt=1), FREE_ON_WARM_START] = 0.4
    """In each step, this share of a user's items is drawn as their history. The others are the targets."""
    id_dropout: Dropout = 0.2
    """How often training hides an id's vector, so that the tower learns to do without it for new users and items. An
    item without features is never hidden."""
    dropout: Dropout = 0
    """The dropout rate in the hidden layers."""

    def build(self, user_width: int, item_width: int) -> "TwoTower":
        """The widths are those of each tower's features side by side, or 0 if it has none."""
        return TwoTower(self, user_width, item_width)


class TowerInputs(NamedTuple):
    """What a tower is told of some users or items. What it lacks is None."""

    id_vectors: torch.Tensor | None
    """[rows, dim], with zeros for an id that is unknown or hidden."""
    features: torch.Tensor | None
    """[rows, width]: the vectors of the fields and the dense values, side by side."""
    history: torch.Tensor | None = None
    """For users: the sum of their items' unit vectors over the root of their number, [rows, dim]."""


class TwoTower(nn.Module):
    """Gives users and items unit vectors [rows, dim]."""

    def __init__(self, config: TwoTowerConfig, user_width: int, item_width: int) -> None:
        super().__init__()
        widths = {"user": user_width, "item": item_width}
        self.towers = nn.ModuleDict({name: _FeatureLayers(config, width) for name, width in widths.items() if width})

    def forward(self, tower: Literal["user", "item"], inputs: TowerInputs) -> torch.Tensor:
        terms = [term for term in (inputs.id_vectors, inputs.history) if term is not None]
        if inputs.features is not None:
            terms.append(self.towers[tower](inputs.features.to(terms[0].dtype)))
        return unit_rows(sum(terms[1:], terms[0]))


class _FeatureLayers(nn.Module):
    """[rows, width] -> [rows, dim]"""

    def __init__(self, config: TwoTowerConfig, width: int) -> None:
        super().__init__()
        self.mlp = MLP([width, *config.mlp], config.dropout)
        self.output = nn.Linear(self.mlp.width, config.dim)
        with torch.no_grad():  # so that at first it does not drown the other terms, whose length is about 1
            for parameter in self.output.parameters():
                parameter.mul_(config.dim**-0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.mlp(x))
