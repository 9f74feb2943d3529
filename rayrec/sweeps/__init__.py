"""Sweeps: what is tried, how a trial runs, and what comes out.

`cluster/tuner.py` runs them on Ray Tune, and `local.py` in this process.

Tune's own search spaces, searchers and `restore` are not used. A space is checked before any Ray is started, a trial's
values depend on the seed and its number alone, and the sweep's folder holds plain JSON that any later Ray can resume.
"""
