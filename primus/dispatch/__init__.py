"""Turns a settled config into processes."""
