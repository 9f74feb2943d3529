"""Turning columns into dense values and ids, for click models and for the towers of retrieval models."""
