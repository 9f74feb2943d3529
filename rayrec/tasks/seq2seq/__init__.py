"""The sequence-to-sequence task: writing one text from another."""
