"""Collective operations between the workers of a run."""
