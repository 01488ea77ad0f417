"""The token cache: how it is filled, stored and read."""
