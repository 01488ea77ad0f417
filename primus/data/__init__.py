"""Data sources, each the module or package of its name, and the readers and the token cache that they share."""
