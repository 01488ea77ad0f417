"""Turns a composed config into a run that can work, or refuses it."""
