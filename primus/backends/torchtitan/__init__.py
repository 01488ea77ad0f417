"""TorchTitan. Only `description` may be imported without torch."""
