"""What the ranks do before the first step."""
