"""The version of rayrec's stored files, and the migration of files that an earlier version wrote.

A format differs from the one before it by defaults that shape a model or the order of its rows. Migrating writes the
earlier behaviour into the stored config, so an old model keeps its scores and an old run goes on as it began.
"""

from collections.abc import Mapping
from typing import Any

from rayrec.config.loading import merge
from rayrec.credentials import holds_credentials
from rayrec.errors import UserError
from rayrec.storage import Location

FORMAT_VERSION = 3


def format_1_settings(config: Mapping[str, Any], for_resuming: bool) -> dict[str, Any]:
    """The keys that format 2 added, each with the value that gives `config` the behaviour of format 1."""
    settings: dict[str, Any] = {
        "data.escape": "quote",
        "data.order": "streamed",
        "data.overlap": "allow",
        "train.output_precision": "same",
    }
    for name in config["data"].get("sources", {}):
        settings[f"data.sources.{name}.escape"] = "quote"
    if config["task"] in ("click", "session"):
        settings |= {"features.spelling": "verbatim", "features.padding": None}
    if config["task"] == "session":
        settings["features.events.finest_time"] = False
    if for_resuming:  # later validations must compare with the best one so far
        settings["eval.weighted"] = False
    return settings


def format_2_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys whose defaults format 3 set, each with the value that gives `config` the behaviour of format 2."""
    if config["task"] != "session":
        return {}
    settings: dict[str, Any] = {"model.popular_negatives": 0}
    if config["model"]["negatives"] == 0:
        settings["model.negatives"] = 0
    if config["model"]["name"] in ("causal_attention", "srgnn"):  # a plug-in holds its own item vectors
        settings["model.item_storage"] = "dense"
    return settings


def migrated(record: Mapping[str, Any], where: Location, for_resuming: bool = False) -> dict[str, Any]:
    """A manifest, `run.json` or `sweep.json` in the current format. Nothing is written."""
    version = record["format"]
    if version == FORMAT_VERSION:
        return dict(record)
    if version not in (1, 2):
        raise UserError(f"{where} has format {version}, and this rayrec reads up to {FORMAT_VERSION}. Upgrade rayrec.")
    config = merge(record["config"], format_2_settings(record["config"]))
    if version == 1:
        config = merge(config, format_1_settings(config, for_resuming))
    if holds_credentials(config["run"].get("mlflow") or ""):  # format 1 let some through, and a config must open
        config = merge(config, {"run.mlflow": "env"})
    return {**record, "format": FORMAT_VERSION, "config": config}
