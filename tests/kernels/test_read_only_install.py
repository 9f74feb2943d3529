"""Kernels where numba can write neither beside their source nor in the home folder."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("temporary_folder_is_ours", [True, False])
def test_kernels_run_without_numbas_own_cache_folders(tmp_path, temporary_folder_is_ours):
    (tmp_path / "kernel.py").write_text(
        "from rayrec.kernels.jit import serial\n@serial\ndef double(x):\n    return 2 * x\nprint(double(21))"
    )
    # Files stand where the folders would be made, since permissions do not stop root.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").touch()
    cache = tmp_path / f"rayrec-kernels-{os.getuid()}"
    if not temporary_folder_is_ours:
        cache.mkdir()
        cache.chmod(0o777)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
    environment |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, tmp_path / "kernel.py"], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("42\n", "")
    assert bool(list(cache.rglob("*.nbc"))) == temporary_folder_is_ours
