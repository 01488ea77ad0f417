"""Measurements, each side by side with what it is compared to. See docs/reference/performance.md."""
