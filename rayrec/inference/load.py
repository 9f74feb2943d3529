"""Finding a trained model, with the settings that may still change."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rayrec import plugins
from rayrec.checkpoints.run_folder import find_model
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.keys import joins_to_reread, keys_with, may_change_when_scoring
from rayrec.config.loading import Overrides, flatten, load_config, read_settings
from rayrec.config.own_code import check_same_code, code_digests
from rayrec.errors import UserError
from rayrec.key_policy import FREE_WHEN_SCORING
from rayrec.settings import as_list


def open_model(name: str | os.PathLike[str] | Snapshot, overrides: Overrides = (), code: Any = ()) -> Snapshot:
    """The model that `name` stands for, once it is known that the user's code is what trained it."""
    plugins.load(as_list(code or ()))
    snapshot = name if isinstance(name, Snapshot) else find_model(os.fspath(name))
    if overrides:
        snapshot = _with_overrides(snapshot, overrides)
    if recorded := snapshot.manifest.get("code"):
        config = snapshot.config
        check_same_code(recorded, code_digests(config), config.run.accept_code, f"The model in {snapshot.folder}")
    if names := joins_to_reread(_keys_of(overrides)):
        fresh = snapshot.build_task().inputs.reread_joins(snapshot.config.data, names)
        snapshot = replace(snapshot, replaced_state=fresh)
    return snapshot


def _keys_of(overrides: Overrides) -> list[str]:
    """The dotted keys that overrides set."""
    if isinstance(overrides, Mapping):
        return [key for key, _ in flatten(overrides)]
    return [text.partition("=")[0] for text in as_list(overrides)]


def _with_overrides(snapshot: Snapshot, overrides: Overrides) -> Snapshot:
    config = snapshot.config
    overrides = [overrides] if isinstance(overrides, str) else overrides
    if fixed := [text for text in overrides if not may_change_when_scoring(config, text.partition("=")[0])]:
        keys = ", ".join(keys_with(config, FREE_WHEN_SCORING))
        raise UserError(f"Only {keys} can change for this trained model, not {fixed[0]}.")
    return snapshot.with_config(load_config(config, overrides))


def overrides_in(config: str) -> list[str]:
    settings = flatten(read_settings(config))
    return [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in settings]
