"""A warm start of a click model, whose features and labels may have been added to, dropped or put in another order."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rayrec.embeddings.spec import TableSpec
from rayrec.errors import UserError
from rayrec.models.click import ClickModelConfig
from rayrec.models.click.dlrm import DLRMConfig
from rayrec.models.click.layouts import Axis, InputNames, Layout, layout_of
from rayrec.tasks.features.batch import COLLECTION
from rayrec.tasks.features.config import ClickFeatures, DenseFeatures
from rayrec.tasks.features.fields import FIXED_TABLE_BITS, Field, Fields
from rayrec.tasks.warm_start import CarryOver, MovedRows, fill_exactly

_DROPPED = -1
_FIELD_KEYS = ("holds", "pooling", "cross", "table")  # those that say what a field's vector means
_TABLE_KEYS = ("ids", "bounds", "quantiles")  # those that say which row a cell has


class ModelInputs(NamedTuple):
    """The inputs of one of the two models."""

    features: ClickFeatures
    fields: Fields
    tables: Sequence[TableSpec]

    def names(self) -> InputNames:
        columns = self.features.dense.columns
        kinds = ("value", "is missing") if self.features.dense.flag_missing else ("value",)
        return InputNames(
            dense=[(kind, column) for kind in kinds for column in columns],
            fields=[field.name for field in self.fields.all],
            histories=[field.name for field in self.fields.all if field.config.holds == "history"],
            dim=self.tables[0].dim,
            outputs=[label.name for label in self.features.labels],
        )

    def feature_names(self) -> list[str]:
        return list(dict.fromkeys([*self.features.dense.columns, *(field.name for field in self.fields.all)]))


class ClickCarryOver(CarryOver):
    """Moves the weights of each feature and label that both models have. They are matched by name.

    The weights that read a new feature start at zero, so the model begins with the scores that it had. Only where a
    model adds table rows straight to its logit does a new field have an effect at once.
    """

    def __init__(self, earlier: ModelInputs, present: ModelInputs, model: ClickModelConfig) -> None:
        """Raises UserError if a feature of both models no longer means what it did."""
        super().__init__(earlier.tables, present.tables)
        self._inputs = earlier, present
        _check_dense(earlier.features.dense, present.features.dense)
        self._table_numbers = _present_table_numbers(earlier.fields, present.fields)
        if not set(earlier.feature_names()) & set(present.feature_names()):
            raise UserError("train.init_from has none of this run's features, so there is nothing to start from.")
        before, now = earlier.names(), present.names()
        self._outputs = _earlier_outputs(before.outputs, now.outputs)
        now = now._replace(outputs=self._outputs)
        self._has_same_inputs = before == now
        self._layouts = layout_of(model, before), layout_of(model, now)
        self._is_dlrm_by_dots = isinstance(model, DLRMConfig) and model.interaction != "cat"

    def notes(self) -> list[str]:
        earlier, present = (inputs.feature_names() for inputs in self._inputs)
        notes = []
        if added := [name for name in present if name not in earlier]:
            notes.append(f"Features that are new since train.init_from: {', '.join(added)}.")
        if dropped := [name for name in earlier if name not in present]:
            notes.append(f"Features of train.init_from that are dropped: {', '.join(dropped)}.")
        if not self._has_same_inputs and self._layouts[0] is None:
            notes.append("Of this model's dense weights, only those whose shape is unchanged are taken over.")
        if self._is_dlrm_by_dots and self._layouts[0] is not None:
            before, now = (_first_vector(inputs.names()) for inputs in self._inputs)
            if before != now:
                notes.append(f"DLRM's top MLP now reads the vector of {now} in place of {before}, so scores will move.")
        return notes + self._notes_on_labels()

    def _notes_on_labels(self) -> list[str]:
        earlier = {label.name: label for label in self._inputs[0].features.labels}
        notes = []
        for label, output in zip(self._inputs[1].features.labels, self._outputs, strict=True):
            if output not in earlier:
                notes.append(f"The label {label.name} is new since train.init_from.")
            elif (source := earlier[output]) != label:
                notes.append(f"The label {label.name} starts from the weights of the {source.objective} {output}.")
        return notes

    def move_rows(self, collection: str, keys: np.ndarray) -> MovedRows:
        earlier, present = self.earlier[COLLECTION], self.present[COLLECTION]
        if earlier.is_dynamic:
            tables, ids = np.divmod(keys, 1 << FIXED_TABLE_BITS)
            tables -= 1
            is_fixed = np.isin(tables, _fixed_table_numbers(self._inputs[0].fields))
        else:
            tables = earlier.tables_of(keys)
            ids = keys - earlier.offsets[tables]
            is_fixed = np.ones(len(keys), bool)
        tables = self._table_numbers[np.where(is_fixed, tables, 0)]
        moved = ids + ((1 + tables) << FIXED_TABLE_BITS if present.is_dynamic else present.offsets[tables])
        # The key of a dynamic field is a hash, which does not tell the field. So such rows stay, all or none.
        kept = np.where(is_fixed, tables != _DROPPED, self._keeps_dynamic_field())
        return MovedRows(kept, np.where(is_fixed, moved, keys)[kept])

    def _keeps_dynamic_field(self) -> bool:
        kept_tables = np.flatnonzero(self._table_numbers != _DROPPED)
        return not np.isin(kept_tables, _fixed_table_numbers(self._inputs[0].fields)).all()

    def fill(self, tensors: Mapping[str, torch.Tensor], stored: Mapping[str, np.ndarray]) -> None:
        earlier, present = self._layouts
        if self._has_same_inputs:
            return fill_exactly(tensors, stored)
        for name, tensor in tensors.items():
            parameter, slash, state = name.partition("/")
            earlier_parameter = _earlier_name(parameter, earlier, present)
            stored_name = earlier_parameter + slash + state
            if stored_name not in stored:  # a new module, which keeps its initial values
                continue
            array = stored[stored_name]
            if earlier and present and parameter in present.axes:
                array = _rearranged(array, earlier.axes[earlier_parameter], present.axes[parameter])
            if earlier or array.shape == tensor.shape:
                fill_exactly({name: tensor}, {name: array})


def _earlier_outputs(earlier: Sequence[str], present: Sequence[str]) -> list[str]:
    """The `present` labels by their earlier names. A new one in the place of a dropped one counts as renamed."""
    outputs = list(present)
    for place, (old, new) in enumerate(zip(earlier, present, strict=False)):
        if new not in earlier and old not in present:
            outputs[place] = old
    return outputs


def _first_vector(names: InputNames) -> str:
    """Whose vector DLRM passes to its top MLP, beside the dot products."""
    return "the dense values" if names.dense else names.fields[0]


def _earlier_name(parameter: str, earlier: Layout | None, present: Layout | None) -> str:
    """What the earlier model called a parameter. It is empty for one whose module is new."""
    if earlier and present:
        for label, module in present.modules.items():
            if parameter.startswith(f"{module}."):
                return earlier.modules[label] + parameter.removeprefix(module) if label in earlier.modules else ""
    return parameter


def _rearranged(array: np.ndarray, earlier: Sequence[Axis | None], present: Sequence[Axis | None]) -> np.ndarray:
    """`array` with its axes in the order of the `present` labels, and zeros for the labels that are new."""
    for axis, (old_labels, new_labels) in enumerate(zip(earlier, present, strict=True)):
        if old_labels is None or new_labels is None:
            continue
        places: dict[Hashable, int] = {label: place for place, label in enumerate(old_labels)}
        one_more = [(0, int(other == axis)) for other in range(array.ndim)]
        array = np.pad(array, one_more).take([places.get(label, -1) for label in new_labels], axis)
    return array


def _fixed_table_numbers(fields: Fields) -> list[int]:
    return [fields.table_numbers[field.table] for field in fields.all if field.id_mapper.config.ids != "dynamic"]


def _check_dense(earlier: DenseFeatures, present: DenseFeatures) -> None:
    """Refuse another scaling of a column that both models have."""
    if present.scale != "minmax":
        return
    for column in set(earlier.columns) & set(present.columns):
        ranges = []
        for dense in (earlier, present):
            place = dense.columns.index(column)
            ranges.append([dense.min[place % len(dense.min)], dense.max[place % len(dense.max)]])
        _refuse_change(column, "[min, max]", *ranges)


def _present_table_numbers(earlier: Fields, present: Fields) -> np.ndarray:
    """For each of the earlier tables its present number, or _DROPPED."""
    numbers = np.full(len(earlier.table_numbers), _DROPPED)
    earlier_fields = {field.name: field for field in earlier.all}
    kept = [(earlier_fields[field.name], field) for field in present.all if field.name in earlier_fields]
    for old, new in kept:
        _check_field(old, new)
        numbers[earlier.table_numbers[old.table]] = present.table_numbers[new.table]
        old_parts, new_parts = ([part for part in old.config.cross if part in _names(f)] for f in (earlier, present))
        _refuse_change(new.name, "the fields among its parts", old_parts, new_parts)
    return numbers


def _names(fields: Fields) -> set[str]:
    return {field.name for field in fields.all}


def _check_field(old: Field, new: Field) -> None:
    """Refuse a change after which a cell would have another row, or a row another meaning."""
    for key in _FIELD_KEYS:
        _refuse_change(new.name, key, getattr(old.config, key), getattr(new.config, key))
    old_ids, new_ids = old.id_mapper, new.id_mapper
    for key in _TABLE_KEYS:
        _refuse_change(new.name, key, getattr(old_ids.config, key), getattr(new_ids.config, key))
    _refuse_change(new.name, "spelling", old_ids.spelling, new_ids.spelling)
    _refuse_change(new.name, "the column number in its hash", old_ids.prefix.decode(), new_ids.prefix.decode())
    if new_ids.config.ids == "hashed":
        _refuse_change(new.name, "rows", old_ids.num_rows, new_ids.num_rows)
    elif new_ids.config.ids in ("vocabulary", "integer") and (new_ids.config.rows or np.inf) < old_ids.num_rows:
        _refuse_change(new.name, "rows", old_ids.num_rows, new_ids.config.rows)  # these may grow, but not shrink


def _refuse_change(feature: str, key: str, earlier: Any, present: Any) -> None:
    if earlier != present:
        raise UserError(
            f"train.init_from has {key}={earlier} for {feature}, but this run has {present}, so its weights would not "
            "fit. To start that feature afresh, make it a field of another name, or drop it."
        )
