"""Run a sweep as a Ray job, from a checkout. CONFIG is `criteo-sweep` unless one is named.

ray job submit --working-dir . -- python jobs/tune.py [CONFIG] [KEY=VALUE ...]
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout serves where rayrec is not installed

from rayrec.cli.job import run_with_default

run_with_default("tune", "criteo-sweep")
