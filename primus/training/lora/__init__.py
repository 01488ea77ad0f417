"""LoRA: its layers, the token rows that it trains beside them, and its files."""
