"""`task=train`. Its loop is `worker.loop`."""

from primus.config.schema import Config, RunConfig
from primus.plan.branch import branch_rows
from primus.plan.estimate import Plan
from primus.plugins import family_of
from primus.tasks import Task
from primus.training.checkpointing_policies import describe_policies
from primus.worker.rank import Rank


class Training(Task):
    name, trains = "train", True

    def label(self, config: Config) -> list[str]:
        return super().label(config)[1:]

    def rows(self, plan: Plan) -> dict[str, str]:
        config, train = plan.config, plan.config.train
        length = f" for train.epochs={train.epochs:g}" if train.epochs else ""
        length = f" for {train.tokens:,} tokens" if train.tokens else length
        rows = {
            "batch": f"{config.global_batch_size} x {family_of(config).describe_sample(config)} (local "
            f"{train.local_batch_size} x accumulation {train.grad_accum} x {config.parallelism.dp} data-parallel)",
            "training": f"{train.steps:,} steps{length}, peak lr {config.optimizer.lr:g}, {describe_training(config)}",
        }
        return rows | super().rows(plan) | branch_rows(config)

    def run(self, rank: Rank) -> None:
        from primus.worker.loop import train
        from primus.worker.timing import time_next_contender

        rank.has_timed = time_next_contender(rank)
        if not rank.has_timed:
            train(rank)


def describe_training(config: RunConfig) -> str:
    """Returns the settings of a step that the header mentions, as one phrase."""
    train = config.train
    settings = {
        f"objective {config.objective}": config.objective,
        "FP8 output layer": config.precision.output,
        "Muon": config.optimizer.algorithm == "muon",
        "BF16 optimizer state": config.optimizer.state_dtype == "bfloat16",
        "documents isolated": config.data.isolate_documents,
        "compiled": train.compile,
        "layers kept gathered": train.keep_gathered and not (config.lora.rank and config.unit == "tokens"),
        "one reduction a step": train.defer_reduction == "all",
        f"auxiliary loss weighed by {config.model.moe.aux_loss}": config.model.moe.aux_loss,
        "routing forced even": train.even_routing,
    }
    of_family = family_of(config).describe_training(config, describe_policies(config))
    return ", ".join([*of_family, *(words for words, applies in settings.items() if applies)])
