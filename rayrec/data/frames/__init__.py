"""Frames, Arrow tables and Ray Datasets, which are stored once and from then on read as files."""
