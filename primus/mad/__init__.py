"""madengine's discover, build and run."""
