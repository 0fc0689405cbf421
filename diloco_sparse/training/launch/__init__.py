"""Starts and supervises this machine's processes."""
