"""Importers, which turn jobs of other systems into rayrec configs and commands. Only they know those systems' keys."""
