"""Reads and writes the files of a run's folder, and of a sweep's or a search's."""
