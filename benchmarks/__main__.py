"""python -m benchmarks [NAME ...] prints the rows of the table in docs/performance.md."""

import argparse
from importlib import import_module

NAMES = [
    "parse",
    "step",
    "end_to_end",
    "memory",
    "workers",
    "resume",
    "sweep",
    "sessions",
    "catalogue",
    "sasrec",
    "retrieval",
    "seq2seq",
    "formats",
    "frames",
    "joins",
    "scoring",
    "serving",
    "ranking",
    "nearest",
    "swaps",
    "ray_serve",
    "headline",
    "survey",
    "interfaces",
    "quality",
    "published",
    "feed",
    "launches",
    "gpu",
]
ON_REQUEST = ["s3", "saving", "namespaces"]
"""The first two need MinIO, and the last needs root."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(NAMES)}; also: {', '.join(ON_REQUEST)}"
)
parser.add_argument("--rounds", type=int, default=5, help="runs to take the median of")
arguments = parser.parse_args()
for name in arguments.names or NAMES:
    import_module(f"benchmarks.{name}").main(arguments.rounds)
