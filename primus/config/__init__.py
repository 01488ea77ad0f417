"""The typed schema, and how Hydra's config groups and overrides fill it."""
