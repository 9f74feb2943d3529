"""The release of rayrec."""

__version__ = "0.3.0"
