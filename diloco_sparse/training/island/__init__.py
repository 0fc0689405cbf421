"""One island's training loop, and what it saves."""
