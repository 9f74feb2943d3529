"""Readers and writers of the file formats of OneFlow, PaddleRec and MindSpore."""
