"""Finding a trained model, with the settings that may still change."""

import json
import os
from typing import Any

from rayrec import plugins
from rayrec.errors import UserError
from rayrec.settings import as_list
from rayrec.training.config_file import Overrides, flatten, load_config, read_settings
from rayrec.training.run_folder import find_model
from rayrec.training.snapshot import Snapshot


def open_model(name: str | os.PathLike[str], overrides: Overrides = (), code: Any = ()) -> Snapshot:
    plugins.load(as_list(code or ()))
    snapshot = find_model(os.fspath(name))
    if not overrides:
        return snapshot
    free = ("data.", "eval.batch_size", *snapshot.config.build_task().keys_for_scoring)
    overrides = [overrides] if isinstance(overrides, str) else overrides
    if fixed := [text for text in overrides if not text.startswith(free)]:
        keys = ", ".join(key + "*" * key.endswith(".") for key in free)
        raise UserError(f"Only {keys} can change for this trained model, not {fixed[0]}.")
    return snapshot.with_config(load_config(snapshot.config, overrides))


def overrides_in(config: str) -> list[str]:
    settings = flatten(read_settings(config))
    return [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in settings]
