"""What the compiled CPU kernels share. Each kernel lives beside the code that it serves."""

# Training threads share their cores with readers. By default a thread spins for milliseconds while it waits for a
# teammate that needs its core. OpenMP reads this when torch is imported.
THREADING_ENVIRONMENT = {"GOMP_SPINCOUNT": "10000"}
