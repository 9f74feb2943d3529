"""What an engineer would write without rayrec. A peer borrows from it only what makes the peer quicker."""
