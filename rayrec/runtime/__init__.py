"""Setting a process up to compute: threads, devices, precision and the network."""
