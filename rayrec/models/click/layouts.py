"""Which input each row and column of a built-in click model's weights belongs to.

A warm start with other features uses this to move the weights of the features that stay.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rayrec.models.click import ClickModelConfig
from rayrec.models.click.dcn import DCNConfig
from rayrec.models.click.deepfm import DeepFMConfig
from rayrec.models.click.din import DINConfig
from rayrec.models.click.dlrm import DLRMConfig
from rayrec.models.click.dnn import DNNConfig
from rayrec.models.click.logistic import LogisticConfig
from rayrec.models.click.mmoe import MMoEConfig
from rayrec.models.click.wide_deep import WideDeepConfig

Axis = list[Hashable]
"""A label for each place along one axis of a parameter. Equal labels in two models mean the same input."""
_BOTTOM = ("the bottom MLP",)  # the vector that DLRM makes of the dense values; no field's name is a tuple


class InputNames(NamedTuple):
    """The names of a model's inputs and of its outputs, in their order."""

    dense: Sequence[Hashable]
    fields: Sequence[str]
    histories: Sequence[str]
    dim: int
    outputs: Sequence[str]

    def vectors(self, owners: Sequence[Hashable], first: int = 0) -> Axis:
        """The labels of some vectors side by side, each from its number `first` on."""
        return [("vector", owner, place) for owner in owners for place in range(first, self.dim)]

    def side_by_side(self, first: int = 0) -> Axis:
        return [*self.vectors(self.fields, first), *self.dense]


class Layout(NamedTuple):
    """The parameters of a model that depend on its inputs."""

    axes: dict[str, tuple[Axis | None, ...]]
    """By a parameter's name, the labels of each axis, or None for an axis that does not depend on the inputs."""
    modules: dict[Hashable, str] = {}
    """The names of the modules that exist for one input or output each, by a label of that."""


def layout_of(config: ClickModelConfig, names: InputNames) -> Layout | None:
    """The layout of a built-in model, or None for any other."""
    inputs = names.side_by_side()
    if type(config).__module__.rpartition(".")[0] != __package__:
        return None
    match config:
        case LogisticConfig():
            return Layout({"weight": (list(names.dense),)})
        case DNNConfig():
            return Layout({_first_layer("mlp", config.mlp, "output"): (None, inputs)})
        case WideDeepConfig() | DeepFMConfig():
            first_layer = _first_layer("deep.mlp", config.mlp, "deep.output")
            return Layout({"wide.weight": (list(names.dense),), first_layer: (None, names.side_by_side(first=1))})
        case DLRMConfig():
            return _dlrm(config, names)
        case DCNConfig():
            return _dcn(config, inputs)
        case DINConfig():
            interests = [(part, history) for history in names.histories for part in ("interest", "times candidate")]
            first_layer = _first_layer("head.mlp", config.mlp, "head.output")
            modules: dict[Hashable, str] = {name: f"attention.{n}" for n, name in enumerate(names.histories)}
            return Layout({first_layer: (None, inputs + names.vectors(interests))}, modules)
        case MMoEConfig():
            return _mmoe(config, names)
    return None


def _first_layer(mlp: str, widths: Sequence[int], next_layer: str) -> str:
    """The name of the weight that an MLP's input meets first. An MLP without layers passes its input on."""
    return f"{mlp}.layers.0.weight" if widths else f"{next_layer}.weight"


def _dlrm(config: DLRMConfig, names: InputNames) -> Layout:
    bottom: Axis = list(names.dense)
    if names.dense and config.bottom_mlp:
        bottom = [("vector", _BOTTOM, place) for place in range(config.bottom_mlp[-1])]
    if config.interaction == "cat":
        top = bottom + names.vectors(names.fields)
    else:
        owners = [_BOTTOM, *names.fields] if names.dense else list(names.fields)
        partners = [owners[: place + config.self_interaction] for place in range(len(owners))]
        pairs = [frozenset([owner, other]) for owner, others in zip(owners, partners, strict=True) for other in others]
        top = [*names.vectors(owners[:1]), *pairs]
    first_layer = _first_layer("top", config.top_mlp, "output")
    return Layout({"bottom.layers.0.weight": (None, list(names.dense)), first_layer: (None, top)})


def _dcn(config: DCNConfig, inputs: Axis) -> Layout:
    axes: dict[str, tuple[Axis | None, ...]] = {"mlp.layers.0.weight": (None, inputs)}
    for number in range(config.cross_layers):
        layer = f"cross.{number}"
        if config.rank is None:
            axes |= {f"{layer}.weight": (inputs, inputs), f"{layer}.bias": (inputs,)}
        else:
            axes |= {f"{layer}.0.weight": (None, inputs), f"{layer}.1.weight": (inputs, None)}
            axes |= {f"{layer}.1.bias": (inputs,)}
    deep = [("deep", label) for label in (range(config.mlp[-1]) if config.mlp else inputs)]
    axes["output.weight"] = (None, [*deep] if config.structure == "stacked" else [*inputs, *deep])
    return Layout(axes)


def _mmoe(config: MMoEConfig, names: InputNames) -> Layout:
    inputs = names.side_by_side()
    towers = [f"towers.{number}" for number in range(len(names.outputs))]
    if config.expert_mlp:
        first_layers = [f"experts.{number}.layers.0.weight" for number in range(config.experts)]
    else:
        first_layers = [_first_layer(f"{tower}.mlp", config.tower_mlp, f"{tower}.output") for tower in towers]
    axes: dict[str, tuple[Axis | None, ...]] = dict.fromkeys(first_layers, (None, inputs))
    axes["gates.weight"] = ([(output, expert) for output in names.outputs for expert in range(config.experts)], inputs)
    return Layout(axes, dict(zip(names.outputs, towers, strict=True)))
