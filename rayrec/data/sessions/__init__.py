"""From event logs and session files to the examples of a session model."""
