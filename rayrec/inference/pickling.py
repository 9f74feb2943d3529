"""Pickling objects together with the plug-in code that they are made of.

Another process cannot import a plug-in's file by name, and the file may have been edited since.
"""

import pickle
import sys
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from rayrec import plugins


def dumps_with_code(value: Any) -> tuple[bytes, list[np.ndarray]]:
    """Pickle `value`, with the modules of all loaded plug-ins by value. Its arrays are given apart, and uncopied."""
    buffers: list[pickle.PickleBuffer] = []
    packages = {module.__name__.partition(".")[0] for module in plugins.loaded.values()} & sys.modules.keys()
    added = [sys.modules[name] for name in packages - cloudpickle.list_registry_pickle_by_value()]
    for package in added:
        cloudpickle.register_pickle_by_value(package)
    try:
        content = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        return content, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    finally:
        for package in added:
            cloudpickle.unregister_pickle_by_value(package)


def loads_with_code(content: bytes, buffers: Sequence[np.ndarray] = ()) -> Any:
    """Unpickle, without letting the plug-ins of a pickled config replace those that this process has loaded."""
    registered = plugins.Registry()
    registered.update(plugins.registry)
    try:
        return pickle.loads(content, buffers=buffers)
    finally:
        plugins.registry.update(registered)
