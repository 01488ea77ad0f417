"""`task=measure`: rank 0 of a job on one device, with the other ranks mirrored. `steps.py` takes its steps."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from primus.callbacks import keys_without_callbacks
from primus.config.convert import updated
from primus.config.places import short_path
from primus.config.schema import Config, ResolvedCheckpoint, ResolvedData, RunConfig
from primus.config.schema.training import Eval, Generate
from primus.errors import Refusal, counted
from primus.plan.estimate import Plan
from primus.plan.measurements import measurements_folder
from primus.plugins import objective_of, source_of, task_of
from primus.runs.folder import RunFolder
from primus.runs.result import Result
from primus.tasks.summary import Rows, pace_of, plan_rows, show_summary, time_span
from primus.tasks.train import Training, describe_training
from primus.terminal import Output
from primus.worker.rank import Rank


class Measuring(Training):
    name, trains, reads_data, mirrors = "measure", False, False, True
    only_prepares = True  # so that the same command, without task=measure, can train in its run.dir

    def label(self, config: Config) -> list[str]:
        return [self.name, *super().label(config)]

    def check(self, config: Config) -> None:
        if objective_of(config).makes_batches:
            raise Refusal(
                f"task=measure cannot time objective={objective_of(config).name}, which makes its own batches. "
                "Leave objective out, or train for a few steps."
            )
        if config.run.dir is None or not (folder := RunFolder(Path(config.run.dir).expanduser())).holds_run():
            return
        if (earlier := task_of(folder.read_config())).name != self.name:
            raise Refusal(
                f"{folder.path} holds a run of task={earlier.name}, which a measurement must not touch. "
                "Leave run.dir out, or choose another."
            )

    def resolve_inputs(self, config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
        """Returns the config with the job's shapes, but without anything that it would read, save or send."""
        data = config.data
        changes: dict[str, Any] = {
            "data": ResolvedData(frames=data.frames, height=data.height, width=data.width),
            "model.video.encoders": None,
            "checkpoint": ResolvedCheckpoint(),
            "eval": Eval(),
            "generate": Generate(),
            **keys_without_callbacks(config),
        }
        if not source_of(config).packs:
            return updated(config, changes), []
        note = (
            "Each sample is measured as one conversation that is all trained on by its next tokens, the costliest kind."
        )
        if config.objective == source_of(config).objective:  # it needs the data that was just replaced
            changes["objective"] = None
        return updated(config, changes), [note]

    def prepare(self, config: RunConfig, folder: RunFolder, rank: int) -> None:
        """Does nothing, since a measurement has nothing to tokenise or download."""

    def mirror_other_ranks(self, config: RunConfig, timeout: timedelta) -> None:
        from primus.tasks.measure.mirror import join_mirror

        join_mirror(config.world_size, timeout, like_gloo=config.on_cpu)

    def run(self, rank: Rank) -> None:
        from primus.tasks.measure.steps import measure

        measure(rank)

    def rows(self, plan: Plan) -> dict[str, str]:
        config = plan.config
        return {
            "batch": super().rows(plan)["batch"],
            "training": describe_training(config),
            "measuring": f"{_subject(config)}, on mock data and random weights",
            **dict(plan_rows(plan)),
        }

    def header(self, plan: Plan, output: Output) -> None:
        if plan.fits is False:
            plan = replace(plan, notes=(*plan.notes, "The plan says that it does not fit. It is tried all the same."))
        super().header(plan, output)

    def summary(self, config: RunConfig, folder: RunFolder, result: Result, output: Output) -> None:
        found = result.measurement
        if found.get("out_of_memory"):
            planned = f"{found['planned_memory_gib']:,.2f} GiB"
            output.error(f"It does not fit: rank 0 ran out of memory, where the plan has a peak of {planned}.")
        if result.status != "completed":
            show_summary(config, folder, result, output)
            return
        output.say(f"Measured {_subject(config)}", "bold green")
        output.rows([*_measured(config, found), *_estimated(config, found["estimated_speed"])])
        if found["stored"]:
            output.rows([("later plans", f"use {short_path(measurements_folder() / found['stored'])}")])
        if config.profile.listed_steps:
            output.rows([("traces", short_path(folder.path / "profile"))])
        output.rows([("folder", short_path(folder.path))])


def _subject(config: RunConfig) -> str:
    if config.world_size == 1:
        return "the job's one rank"
    stage = f" (the first of {config.parallelism.pp} pipeline stages)" if config.parallelism.pp > 1 else ""
    return f"rank 0 of {config.world_size:,}{stage} with the others mirrored"


def _measured(config: RunConfig, found: dict[str, Any]) -> Rows:
    peak, seconds, timed = found["peak_memory_gib"], found["compute_seconds"], found["timed_seconds"]
    kind = "resident" if config.on_cpu else "reserved"
    capacity = f" of {config.hw.memory_gib:,.1f}" if config.hw.memory_gib else ""
    spread = f"median of {counted(len(timed), 'step')}; {min(timed):.3g} to {max(timed):.3g}"
    memory = f"{peak:,.2f}{capacity} GiB peak {kind}"
    compute = f"{seconds:.3g} s a step ({spread})"
    if planned := found["planned_compute_seconds"]:
        compute += f"; planned {planned:.3g} (measured {seconds / planned - 1:+.0%})"
    planned = found["planned_memory_gib"]
    rows = [("memory", f"{memory}; planned {planned:,.2f} (measured {peak / planned - 1:+.0%})"), ("compute", compute)]
    if config.parallelism.pp > 1:
        rows.append(("", "the plan's figures are the busiest stage's, and a later one may need more than the first"))
    return rows


def _estimated(config: RunConfig, speed: dict[str, float] | None) -> Rows:
    rest = "the network and the pipeline's bubble are" if config.parallelism.pp > 1 else "the network is"
    if speed is None:
        return [
            ("speed", f"unknown: {rest} not measured, and an estimate needs hw.bf16_tflops, .memory_tb_s, .link_gb_s")
        ]
    pace = f"{pace_of(speed)} per device, {speed['step_seconds']:.3g} s a step, {time_span(speed['run_seconds'])}"
    return [("speed", f"about {pace} in all"), ("", f"compute is measured; {rest} estimated, not measured")]
