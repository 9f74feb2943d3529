"""Reading a sample of some inputs and reporting on it, for `rayrec init` and `rayrec check`."""
