"""Saves, loads and exports a run's weights."""
