"""What an engineer would write without rayrec. Nothing here imports it."""
