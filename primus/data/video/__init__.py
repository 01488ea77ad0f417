"""Clips and captions to batches of latents."""
