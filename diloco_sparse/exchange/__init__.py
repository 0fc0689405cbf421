"""Moves bytes between islands. It knows nothing of what they mean."""
