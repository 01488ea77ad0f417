"""Wan video models, on diffusers."""
