"""Loads a run's model, data and user code."""
