"""Finds data files, and reads the documents or records in each file format."""
