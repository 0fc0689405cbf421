"""Creates and applies patches."""
