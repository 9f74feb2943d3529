"""Self-contained HTML pages for runs and sweeps."""
