"""Runs a search, which is a sweep whose next point depends on how the earlier ones did."""
