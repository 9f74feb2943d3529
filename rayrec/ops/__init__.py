"""Tensor operations that have a compiled form for CPUs and a form in plain torch for every device."""
