"""`task=preflight`: checks every node, and names any that is slow or broken."""

import dataclasses

from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.runs.events import recorded_errors
from primus.runs.folder import RunFolder
from primus.runs.result import Result
from primus.tasks.diagnosis import Diagnosis
from primus.tasks.preflight.checks import broken_nodes, exclusion, some
from primus.terminal import Output
from primus.worker.rank import Rank


class PreflightCheck(Diagnosis):
    name, examines_gpus = "preflight", True

    def label(self, config: Config) -> list[str]:
        return [self.name, config.hw.name]

    def resolve_inputs(self, config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
        shares = config.preflight
        if shares.fail_share > shares.slow_share:
            raise Refusal(
                f"preflight.fail_share={shares.fail_share:g} is above preflight.slow_share={shares.slow_share:g}, "
                "so a device would fail before it was called slow. Lower the first, or raise the second."
            )
        return config, []

    def run(self, rank: Rank) -> None:
        from primus.tasks.collectives.timing import Timer
        from primus.tasks.preflight.probes import own_device
        from primus.tasks.preflight.stages import preflight

        device, torch_problem = own_device(rank.config)
        rank.world = dataclasses.replace(rank.world, device=device)
        timer = Timer(device, rank.world.barrier, rank.world.timeout)
        self.diagnose(rank, lambda job: preflight(rank.config, job, timer, torch_problem))

    def summary(self, config: RunConfig, folder: RunFolder, result: Result, output: Output) -> None:
        super().summary(config, folder, result, output)
        errors = recorded_errors(folder, result.attempt or "")
        if result.status == "failed" and (broken := broken_nodes(config, result.diagnostics, errors)):
            exclude = exclusion(config, sorted({*broken, *result.diagnostics.get("bad_nodes", [])}))
            output.error(f"The trouble began on {some(broken)}." + (f" Run it again with {exclude}" if exclude else ""))
