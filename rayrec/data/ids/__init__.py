"""What counts as one id, for every task and every way to store it."""
