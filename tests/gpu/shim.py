"""Building and loading shim.cpp, the native part of the simulated GPU. This module must not import torch."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_SOURCE = Path(__file__).with_suffix(".cpp")
_TORCH = Path(importlib.util.find_spec("torch").origin).parent

is_loaded = False


def why_unavailable():
    """Why no GPU can be simulated on this machine, or None if one can."""
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if (_TORCH / "lib" / "libtorch_cuda.so").exists():
        return "the simulated GPU needs a build of torch without CUDA"
    if not shutil.which("g++"):
        return "the simulated GPU needs g++"
    return None


def build():
    """The path of the compiled shim. It is kept in __pycache__, for each source and release of torch."""
    version = hashlib.sha256(_SOURCE.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()[:16]
    library = _SOURCE.parent / "__pycache__" / f"shim-{version}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            against_torch = [f"-I{_TORCH}/include", f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu"]
            compiler = ["g++", "-std=c++20", "-shared", "-fPIC"]
            subprocess.run([*compiler, _SOURCE, "-o", unfinished, *against_torch], check=True)
            os.replace(unfinished, library)
    return library


def load():
    """Load the shim into this process, for good. torch looks for CUDA's hooks only once, so this comes before it."""
    global is_loaded
    if is_loaded:
        return
    if "torch" in sys.modules:
        raise RuntimeError("The simulated GPU's shim must be loaded before torch is imported.")
    ctypes.CDLL(str(_TORCH / "lib" / "libtorch_cpu.so"))
    ctypes.CDLL(str(build()))
    is_loaded = True
