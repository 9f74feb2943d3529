"""Whether the user's code is still the code that a run or a model was trained with."""

from collections.abc import Collection, Mapping

from rayrec import plugins
from rayrec.config.schema import Config
from rayrec.errors import UserError
from rayrec.settings import as_list


def code_digests(config: Config) -> dict[str, str]:
    """The digest of the code behind each plug-in that `config` uses, under labels such as `model gated`."""
    formats = [part.format for part in (config.data, *config.data.sources.values())]
    labels = [
        plugins.label("task", config.task),
        plugins.label("model", getattr(config.model, "name", "")),
        *(plugins.label("loss", name) for name in _names(config, "loss")),
        *(plugins.label("metric", name) for name in _names(config, "metrics")),
        *(plugins.label("transform", name) for name in _names(config, "transforms")),
        *(plugins.label("reader", name) for name in formats if name),
    ]
    return {label: plugins.registry.digests[label] for label in labels if label in plugins.registry.digests}


def _names(config: Config, key: str) -> list[str]:
    """The names under a key of `features`, which not every task has."""
    return as_list(getattr(config.features, key, ()))


def check_same_code(recorded: Mapping[str, str], now: Mapping[str, str], accepted: Collection[str], work: str) -> None:
    """Refuse plug-ins whose code is neither the recorded nor an accepted one. `work` says what was trained."""
    edited = {label: now[label] for label in recorded if now.get(label) not in (None, recorded[label], *accepted)}
    if not edited:
        return
    digests = sorted({*accepted, *edited.values()})
    value = digests[0] if len(digests) == 1 else f"[{','.join(digests)}]"
    raise UserError(
        f"{work} was trained with other code for your {' and '.join(edited)}. Restore that code, or train in a new "
        f"run.dir. If the edit is meant for these weights, set run.accept_code={value} (with --set when scoring)."
    )
