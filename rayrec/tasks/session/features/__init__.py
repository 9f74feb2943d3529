"""Turning event logs and files of sessions into the examples of a session model."""
