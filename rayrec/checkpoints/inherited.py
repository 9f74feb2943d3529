"""Settings that a run takes from the stored work that it continues, unless the user has set them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rayrec.checkpoints.run_folder import RunFolder, find_model
from rayrec.checkpoints.stored_format import format_1_settings, format_2_settings, migrated
from rayrec.config.loading import flatten, merge
from rayrec.errors import StorageOutage, UserError
from rayrec.storage import Location, absolute_output


def with_inherited_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, with the stored values of the keys whose default depends on the format that began the work.

    So the command that began a run of an earlier format resumes it, and a warm start finds each id in its row.
    """
    given = dict(flatten(settings))
    inherited: dict[str, Any] = {}
    with _unless_unreadable():
        if source := given.get("train.init_from"):
            inherited["features.spelling"] = find_model(str(source)).manifest["config"]["features"]["spelling"]
    with _unless_unreadable():
        inherited |= _of_resumed_work(Location.of(absolute_output(str(given["run.dir"]))))
    return merge(settings, {key: value for key, value in inherited.items() if key not in given})


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    """Pass over stored work that cannot be opened. The step that needs it reports that."""
    try:
        yield
    except StorageOutage:
        raise  # the work may be there, and the run would go on without its settings
    except (OSError, UserError, ValueError, KeyError, TypeError):
        pass


def _of_resumed_work(root: Location) -> dict[str, Any]:
    """The settings of earlier formats that the run or sweep in `root` still has, if there is one to resume."""
    if RunFolder(root).checkpoint_steps():
        identity = RunFolder(root).identity
    elif (root / "trials").children():
        identity = root / "sweep.json"
    else:
        return {}
    config = migrated(identity.read_json(), root, for_resuming=True)["config"]
    stored = dict(flatten(config))
    earlier = format_1_settings(config, for_resuming=True) | format_2_settings(config)
    return {key: value for key, value in earlier.items() if stored[key] == value}
