"""The compiled scanners on damaged input, with bounds checks on. They may give rows, bad rows or a UserError.

After changing a scanner, run the fuzzer at length, with a seed of your own. It takes a few minutes:

    NUMBA_BOUNDSCHECK=1 python -m tests.fuzz --cases 20000 --seed 1
"""

import json
import os
import subprocess
import sys

from tests.fuzz.planted import INDICES, SIZE, WIDTHS
from tests.helpers import ROOT


def run_module(*words, **environment):
    """The JSON lines that it prints, as one dict."""
    done = subprocess.run(
        [sys.executable, "-m", *words],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return {key: value for line in done.stdout.splitlines() for key, value in json.loads(line).items()}


def test_the_checked_mode_stops_exactly_the_accesses_out_of_bounds_and_shares_no_cached_code(tmp_path):
    def stopped(checked):
        return run_module("tests.fuzz.planted", NUMBA_BOUNDSCHECK=checked, NUMBA_CACHE_DIR=str(tmp_path))

    def cache():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.nb?")}

    assert stopped("0") == {name: [] for name in WIDTHS}
    unchecked_code = cache()
    assert unchecked_code
    assert stopped("1") == {
        name: [at for at in INDICES if at < 0 or at + width > SIZE] for name, width in WIDTHS.items()
    }
    assert cache() == unchecked_code


def test_no_damaged_input_breaks_a_scanner():
    # Checked kernels are never cached, and most of the time to compile them would go into optimising.
    outcomes = run_module("tests.fuzz", "--cases", "200", NUMBA_BOUNDSCHECK="1", NUMBA_OPT="0")
    assert len(outcomes) >= 16
    for name, counts in outcomes.items():
        assert counts["rows"] >= 20, name
        assert name in ("hashes", "id_spelling", "multislot_writer") or counts["rows"] <= 180, name
