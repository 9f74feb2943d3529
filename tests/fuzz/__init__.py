"""A fuzzer for the compiled scanners. tests/test_fuzz.py says how to run it."""
