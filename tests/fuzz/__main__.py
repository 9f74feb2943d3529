"""Runs the fuzzer, and prints how the cases of each target ended. The exit code is 1 if any case failed."""

import argparse
import faulthandler
import json
import random
import resource
import sys
import tempfile
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from rayrec.kernels.jit import CHECKED
from tests.fuzz.files import FILE_MAKERS, read_damaged_file
from tests.fuzz.references import KERNEL_TARGETS

TARGETS = {target.__name__: target for target in KERNEL_TARGETS}
TARGETS |= {make.__name__: partial(read_damaged_file, make) for make in FILE_MAKERS}

MEMORY_BYTES = 2**31  # for the whole process; no input is larger than a few hundred kilobytes
HANG_SECONDS = 300  # for one case, which may have to compile its kernels on a busy machine


def run_target(name, seed, num_cases, path):
    """Counts the outcomes. Of the failures at one line of code, only the first is shown."""
    outcomes, shown = Counter(), set()
    for number in range(num_cases):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        path.unlink(missing_ok=True)
        try:
            outcomes[TARGETS[name](random.Random(f"{name} {seed} {number}"), path)] += 1
        except Exception as error:
            outcomes["failed"] += 1
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (frame.filename, frame.lineno) not in shown:
                shown.add((frame.filename, frame.lineno))
                content = path.read_bytes() if path.exists() else b""
                print(f"Case {number} of {name}, seed {seed}, failed on {content!r:.600}", file=sys.stderr)
                traceback.print_exc()
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--cases", type=int, default=1000, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not CHECKED:
        parser.error("set NUMBA_BOUNDSCHECK=1, or accesses out of bounds would pass unnoticed")
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    num_failed = 0
    with tempfile.TemporaryDirectory(prefix="rayrec-fuzz-") as folder:  # after a crash or hang, it holds the input
        for name in options.targets:
            outcomes = run_target(name, options.seed, options.cases, Path(folder, name))
            print(json.dumps({name: outcomes}), flush=True)
            num_failed += outcomes["failed"]
    return 1 if num_failed else 0


if __name__ == "__main__":
    sys.exit(main())
