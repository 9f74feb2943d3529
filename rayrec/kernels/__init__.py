"""What the compiled CPU kernels share. Each kernel lives beside the code that it serves."""
