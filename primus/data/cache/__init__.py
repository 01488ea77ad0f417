"""The token cache on disk: how its folders are written, checked and read."""
