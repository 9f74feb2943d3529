"""`rayrec check`: trying a config on a sample of its inputs."""
