"""What an island knows: the state that all islands share, and its own private state."""
