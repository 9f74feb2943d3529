"""The tools with which CPU kernels are written and compiled.

The kernels themselves are elsewhere: those for tensors in `rayrec.ops`, and the others beside the code that they serve.
"""

# Training threads share their cores with readers. By default a thread spins for milliseconds while it waits for
# another thread that needs its core. OpenMP reads this setting when torch is imported.
THREADING_ENVIRONMENT = {"GOMP_SPINCOUNT": "10000"}
