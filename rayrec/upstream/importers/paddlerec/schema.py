"""Reading PaddleRec's YAML: its keys, their defaults, and the `{workspace}` placeholder."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rayrec.config.limits import MAX_CONFIG_BYTES, parse_yaml
from rayrec.config.loading import check_section
from rayrec.errors import UserError, did_you_mean
from rayrec.settings import Settings, as_list
from rayrec.storage import absolute
from rayrec.upstream.importers.job import ANY_CASE

PACKAGE = "paddlerec."
_MAX_ENTRIES = 100  # of each list, since every runner may go through every phase and dataset
_MAX_PATH_LENGTH = 4096


def _as_text(value: Any) -> Any:
    """Undo YAML's reading of an empty value as null, and of a name such as 0 as a number."""
    if value is None:
        return ""
    return str(value) if type(value) is int else value


_Text = Annotated[str, BeforeValidator(_as_text)]
_Names = Annotated[list[_Text], BeforeValidator(as_list)]


class Dataset(Settings):
    """An entry of `dataset`: where rows are, and how they are parsed."""

    batch_size: PositiveInt
    data_path: Annotated[_Text, Field(min_length=1)]
    type: Literal["DataLoader", "QueueDataset"] = "DataLoader"
    data_converter: _Text = ""
    sparse_slots: _Text = ""
    dense_slots: _Text = ""


class Optimizer(Settings):
    """The section `hyper_parameters.optimizer`."""

    kind: Annotated[Literal["adam", "sgd", "adagrad"], ANY_CASE, Field(alias="class")] = "adam"
    learning_rate: PositiveFloat = 1e-3
    decay_steps: Annotated[PositiveFloat, Field(le=1e9)] | None = None  # in epochs
    decay_rate: PositiveFloat | None = None
    l2: NonNegativeFloat = 0
    strategy: Any = None
    adam_lazy_mode: bool = True


class HyperParameters(Settings):
    """The section `hyper_parameters`, with the keys of both stock models."""

    optimizer: Optimizer = Optimizer()
    sparse_feature_number: Annotated[int, Field(ge=2)]
    sparse_feature_dim: PositiveInt
    corpus_size: PositiveInt | None = None
    gnn_propogation_steps: NonNegativeInt | None = None
    fc_sizes: list[PositiveInt] | None = None
    sparse_inputs_slots: PositiveInt | None = None
    dense_input_dim: NonNegativeInt | None = None
    distributed_embedding: Any = None


class Runner(Settings):
    """An entry of `runner`: one training or scoring run over some phases."""

    kind: Annotated[
        Literal["train", "infer", "local_cluster_train", "cluster_train"], ANY_CASE, Field(alias="class")
    ] = "train"
    device: Annotated[Literal["cpu", "gpu"], ANY_CASE] = "cpu"
    epochs: Annotated[PositiveInt, Field(le=10_000)] = 1
    phases: _Names = []
    print_interval: PositiveInt = 20
    init_model_path: _Text = ""
    save_checkpoint_interval: int = -1
    save_checkpoint_path: _Text = ""
    save_inference_interval: int = -1
    save_inference_path: _Text = ""
    save_inference_feed_varnames: _Names = []
    save_inference_fetch_varnames: _Names = []
    save_step_interval: int = -1
    save_step_path: _Text = ""
    runner_result_dump_path: _Text = ""
    selected_gpus: _Text = ""
    worker_num: PositiveInt = 1
    server_num: Any = None
    fleet_mode: Any = None
    distribute_strategy: Any = None


class Phase(Settings):
    """An entry of `phase`: a model on a dataset."""

    model: str
    dataset_name: _Text
    thread_num: PositiveInt = 1


class Document(Settings):
    """The whole file. Its three lists are kept as mappings from their entries' names."""

    workspace: str = ""  # as it was written
    mode: Annotated[_Names, Field(min_length=1)]
    dataset: dict[str, Dataset]
    hyper_parameters: HyperParameters
    runner: dict[str, Runner]
    phase: Annotated[dict[str, Phase], Field(min_length=1)]


_LISTS: dict[str, type[Settings]] = {"dataset": Dataset, "runner": Runner, "phase": Phase}


def read_document(path: Path, workspace: str | None) -> Document:
    """Parse and check a file. `workspace` overrides the folder that `{workspace}` stands for."""
    with path.open("rb") as file:
        given = parse_yaml(file.read(MAX_CONFIG_BYTES + 1), str(path))
    if not isinstance(given, dict):
        raise UserError(f"{path} should hold PaddleRec's dataset, hyper_parameters, mode, runner and phase.")
    given |= {name: _by_name(given.get(name), name, path) for name in _LISTS}
    folder = absolute(workspace or _workspace_folder(str(given.get("workspace", "")), path))
    document = check_section(Document, _with_workspace(given, folder), lambda: _known_keys(given))
    _check_names(document.mode, document.runner, "mode", "runner")
    for name, runner in document.runner.items():
        _check_names(runner.phases, document.phase, f"runner.{name}.phases", "phase")
    for name, phase in document.phase.items():
        _check_names([phase.dataset_name], document.dataset, f"phase.{name}.dataset_name", "dataset")
    return document


def _by_name(entries: Any, section: str, path: Path) -> dict[str, Any]:
    """A list of named entries, as a mapping from each name to the rest of its entry."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "name" in entry for entry in entries):
        raise UserError(f"{path}: {section} should be a list whose entries each have a name, as in PaddleRec 1.8.")
    if len(entries) > _MAX_ENTRIES:
        raise UserError(f"{path}: {section} has {len(entries):,} entries, and may have at most {_MAX_ENTRIES}.")
    named: dict[str, Any] = {}
    for entry in entries:
        if (name := str(entry["name"])) in named:
            raise UserError(f"{path}: {section} has two entries named {name}.")
        named[name] = {key: value for key, value in entry.items() if key != "name"}
    return named


def _workspace_folder(workspace: str, path: Path) -> str:
    """The folder that the file's `workspace` names.

    That may be a package such as paddlerec.models.rank.dnn. Where PaddleRec is not installed, such a package is taken
    to be the folder that holds the file.
    """
    if not workspace.startswith(PACKAGE):
        return workspace or str(path.parent)
    installed = find_spec("paddlerec")
    if installed is None or installed.origin is None:
        return str(path.parent)
    return str(Path(installed.origin).parent.joinpath(*workspace.split(".")[1:]))


def _with_workspace(value: Any, folder: str) -> Any:
    """A value with `{workspace}` replaced in all of its strings."""
    if isinstance(value, dict):
        return {key: _with_workspace(member, folder) for key, member in value.items()}
    if not isinstance(value, str) or "{workspace}" not in value:
        return value
    if len(value) + value.count("{workspace}") * len(folder) > _MAX_PATH_LENGTH:
        raise UserError(f"{value:.80} has more than {_MAX_PATH_LENGTH:,} characters once its workspace is filled in.")
    return value.replace("{workspace}", folder)


def _known_keys(given: Mapping[str, Any]) -> list[str]:
    """Every dotted key that the file could have, to suggest one for a misspelt key."""
    sections: dict[str, type[Settings]] = {"": Document, "hyper_parameters.": HyperParameters}
    sections["hyper_parameters.optimizer."] = Optimizer
    sections |= {f"{section}.{name}.": schema for section, schema in _LISTS.items() for name in given[section]}
    return [
        prefix + (field.alias or name)
        for prefix, schema in sections.items()
        for name, field in schema.model_fields.items()
    ]


def _check_names(names: list[str], known: Mapping[str, Any], key: str, what: str) -> None:
    for name in names:
        if name not in known:
            raise UserError(f"{key}: {name} is no {what} ({', '.join(known)}).{did_you_mean(name, known)}")
