"""A model that a server has loaded and checked, and whose answers no longer depend on its folder."""

import ctypes
import mmap
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from rayrec.config.loading import Overrides
from rayrec.embeddings.stored import StoredPart
from rayrec.errors import UserError
from rayrec.inference.load import open_model
from rayrec.inference.model import Model
from rayrec.inference.network import MAPPED_FROM_BYTES
from rayrec.serving.copies import private_copy
from rayrec.serving.sighting import Sighting

_CHUNK_VALUES = 2**16
_madvise = ctypes.CDLL(None).madvise


class HeldModel:
    """A whole model with finite weights. Small tables are in memory, and large ones are mapped from a private copy."""

    def __init__(self, sighting: Sighting, overrides: Overrides, device: str, in_place: bool) -> None:
        """Load a model or raise UserError. It runs no code of the user's. `in_place` maps local files themselves."""
        self.identity = sighting.identity
        self.source = sighting.snapshot.folder
        sighting.check_has_all_files()
        snapshot = open_model(sighting.snapshot, overrides)
        is_mapped = sighting.num_bytes >= MAPPED_FROM_BYTES
        with ExitStack() as stack:
            if is_mapped and not (in_place and self.source.is_local):
                snapshot = replace(snapshot, folder=stack.enter_context(private_copy(sighting)))
            try:
                snapshot.read_profile()  # scoring would go on without a damaged one, and so without its gauges
                self.model = Model(snapshot, device, is_mapped)
                self.model.open_index()
                _check_finite(self.model, is_mapped)
            except UserError as error:
                error.args = (str(error).replace(str(snapshot.folder), str(self.source)),)
                raise
            self._copy = stack.pop_all()

    def release_copy(self) -> None:
        """Let the private copy be deleted. The model can still answer, since a mapping outlives its file."""
        self._copy.close()

    def free(self) -> None:
        """Drop the model, a part of its tables at a time, because no other thread runs while memory is given back."""
        parts = [part for _, part in _parts_of(self.model)]
        del self.model
        while parts:
            parts.pop()
        self.release_copy()


def _parts_of(model: Model) -> list[tuple[str, StoredPart]]:
    return [(name, part) for name, rows in model.network.tables.collections.items() for part in rows.parts]


def _check_finite(model: Model, is_mapped: bool) -> None:
    """Refuse NaN or infinite weights. This reads every page of the tables, so that no request is the first to."""
    not_finite = [name for name, weights in model.network.model.named_parameters() if not weights.isfinite().all()]
    for name, part in _parts_of(model):
        values = part.weights.reshape(-1)
        if is_mapped:
            _advise(values, mmap.MADV_SEQUENTIAL)
        chunks = (values[start : start + _CHUNK_VALUES] for start in range(0, len(values), _CHUNK_VALUES))
        if not all(np.isfinite(chunk).all() for chunk in chunks):
            not_finite.append(name)
        if is_mapped:
            _advise(values, mmap.MADV_RANDOM)
    if not_finite:
        raise UserError(f"The model in {model.snapshot.folder} has NaN or infinite weights, in {not_finite[0]}.")


def _advise(mapped: np.ndarray, advice: int) -> None:
    """Tell the system in which order a mapped array will be read."""
    offset = mapped.ctypes.data % mmap.PAGESIZE
    _madvise(ctypes.c_void_p(mapped.ctypes.data - offset), ctypes.c_size_t(mapped.nbytes + offset), advice)
