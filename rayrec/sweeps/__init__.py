"""Sweeps: what is tried, how a trial runs, and what comes out. `cluster/tuner.py` runs them on Ray Tune."""
