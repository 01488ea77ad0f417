"""Implementations of the operations that dominate a step."""
