"""Adapters for outside tools. Import the one that you use by name."""
