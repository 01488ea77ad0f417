"""Reads records in the usual formats of conversations and preference pairs, as lists of messages."""
