"""Compares stored runs, and draws them as a page."""
