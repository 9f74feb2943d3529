"""A fuzzer for the compiled scanners. tests/data/formats/test_fuzz.py says how to run it."""
