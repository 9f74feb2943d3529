"""Tensor operations that have a compiled form for CPUs and a form in plain torch for every device.

Each file holds one operation with all of its forms, and `backend.py` chooses among them.
"""
