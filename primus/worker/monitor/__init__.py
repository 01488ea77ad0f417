"""Watches a run as it trains: its metrics, its health and its slow ranks."""
