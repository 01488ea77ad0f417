"""What training minimises."""

from primus.config.schema import Config


class Objective:
    name: str
    needs_logits = False

    def check(self, config: Config) -> None:
        """Refuses a run that cannot compute it."""
