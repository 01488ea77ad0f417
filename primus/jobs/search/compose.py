"""Composes a search from its command, and checks it against any search that its folder already holds."""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from primus.config.convert import format_value, updated
from primus.config.experiments import with_sweeper_params
from primus.config.files import HeldFiles
from primus.config.groups import Catalog
from primus.config.interpolation import VARIABLE
from primus.config.overrides import Override
from primus.config.places import absolute, short_path
from primus.config.schema import Config, Request
from primus.config.search_space import Params, Space
from primus.errors import Refusal
from primus.jobs.pins import Pins
from primus.jobs.search.study import Study, result_field
from primus.jobs.sweep import check_root, in_folder
from primus.plan.continuation import deciding_settings
from primus.plan.estimate import Plan
from primus.plan.requests import requests_for
from primus.plan.resolve import is_too_large_to_start
from primus.plugins import task_of
from primus.runs.folder import RunFolder, default_dir
from primus.runs.search import Command, Draw, SearchRecord, is_search, read_search
from primus.runs.sweep import is_incidental, is_sweep
from primus.terminal import PROGRAM

MAX_REFUSED = 200
"""The number of refused points in a row after which the search takes it that no point is left."""
_NOT_OF_ONE_RUN = ("search.", "run.dir", "format", "dry_run", "launcher.parallel")


@dataclass(frozen=True)
class Search:
    command: Command
    catalog: Catalog
    space: Space
    config: Config
    """The config of one point, for the settings that all points share."""
    examples: list[Params]
    """A point for each option that is searched over. Together they read every config file."""

    def request(self, params: Params) -> Request:
        return requests_for([self.space.point(params)], self.catalog)[0]

    def plan(self, draw: Draw, folder: RunFolder, pins: Pins) -> Plan:
        request = in_folder(self.request(draw.params), folder, " ".join(draw.overrides))
        _check_metric(request.config)
        return pins.resolve(replace(request, config=updated(request.config, {"launcher.wait": False})))

    @property
    def shared(self) -> list[str]:
        """Returns the overrides that every trial has."""
        return [each for each in map(str, self.space.fixed) if not is_incidental(each)]

    def command_of(self, draw: Draw) -> str:
        """Returns the command that runs one point alone. It undoes any search and folder that a file sets."""
        flags = [word for folder in self.catalog.user_dirs for word in ("--config-dir", short_path(folder))]
        flags += ["--config-name", name] if (name := self.catalog.config_name) else []
        kept = [each for each in self.space.point(draw.params) if not each.key.startswith(_NOT_OF_ONE_RUN)]
        (alone,) = requests_for([kept], self.catalog)
        kept += [Override("run.dir", None)] if alone.config.run.dir else []
        off = ["search=none"] if alone.config.search != Config().search else []
        return f"{PROGRAM} {shlex.join([*flags, *(each.as_typed for each in kept), *off])}"


def find_search(arguments: Sequence[str], catalog: Catalog) -> Search | None:
    """Returns the search that the arguments describe, or None if they describe a plain sweep."""
    space = Space.of(with_sweeper_params(arguments, catalog), catalog)
    if not (config := requests_for([space.point(space.first)], catalog)[0].config).searches:
        return None
    if not isinstance(files := catalog.files, HeldFiles):
        return find_search(arguments, replace(catalog, files=HeldFiles()))
    space.check()
    if not task_of(config).trains or config.rehearse:
        raise Refusal("A search judges runs of task=train. To compare plans or anything else, leave search= out.")
    unordered = [each for each in space.dimensions if not (each.interval or each.is_ordered)]
    others = [space.first | {each.key: index} for each in unordered for index in range(1, len(each.values))]
    requests_for([space.point(each) for each in others], catalog)  # a misspelt option refuses the search
    last = {each.partition("=")[0].lstrip("+~"): each for each in arguments}
    sources = list(map(str, catalog.user_dirs)), catalog.config_name, str(Path.cwd())
    command = Command(list(last.values()), *sources, catalog.resolver_cache, files)
    return Search(command, catalog, space, config, [space.first, *others])


def root_of(search: Search) -> Path:
    return Path(absolute(chosen)) if (chosen := search.config.run.dir) else default_dir("search")


def check_search(search: Search) -> Plan | None:
    """Checks the search, and writes nothing. Returns the plan of the first trial if the search is new."""
    record = record_for(search, root := root_of(search))
    if record.trials:
        return None
    if found := next_runnable(
        search, Study(search.space, search.config), RunFolder(root / "0"), record.refused, Pins()
    ):
        return found[1]
    raise Refusal(f"No point of this search can run. The first, {why_refused(record.refused[0])}")


def record_for(search: Search, root: Path) -> SearchRecord:
    """Returns the search's record in `root`, or a new one. It refuses a folder that holds a different search."""
    space = sorted([*search.shared, *map(str, search.space.dimensions)])
    record = SearchRecord(search.command, result_field(search.config), space)
    if not is_search(root):
        if is_sweep(root):
            raise Refusal(f"{root} holds a sweep, not a search. Choose another run.dir.")
        check_root(root)
        return record
    if not (earlier := read_search(root)).trials:
        return record
    variables = [name for name in search.command.resolved if name in earlier.command.resolved and VARIABLE in name]
    was, now = (
        {
            *itertools.filterfalse(is_incidental, each.space),
            f"search.metric={each.metric}",
            *(f"{name}={each.command.resolved[name]}" for name in variables),
        }
        for each in (earlier, record)
    )
    if was == now and search.command.files.texts != earlier.command.files.texts:
        was, now = (_settings(search, files) for files in (earlier.command.files, search.command.files))
    if was != now:
        sides = {"had": was - now, "has": now - was}
        said = " and this one ".join(f"{verb} {', '.join(sorted(only))}" for verb, only in sides.items() if only)
        whose = "it" if was - now else "this one"
        raise Refusal(
            f"{root} holds another search: {whose} {said}. "
            "Trials must compare, so choose another run.dir; `resume` goes on with it as it was."
        )
    search.command.resolved.update(earlier.command.resolved)
    # If it ran out of points, that may have been this machine's doing.
    return replace(earlier, command=search.command, refused=[] if earlier.is_spent else earlier.refused, is_spent=False)


def _settings(search: Search, files: HeldFiles) -> set[str]:
    """Returns the settings that decide a trial's figures, as those config files give them."""
    requests = requests_for(
        [search.space.point(each) for each in search.examples], replace(search.catalog, files=files)
    )
    return {
        f"{key}={format_value(value)}" for each in requests for key, value in deciding_settings(each.config).items()
    }


def _check_metric(config: Config) -> None:
    metric = config.search.metric
    lacks = {
        "eval_loss": not config.eval.every and "eval.every. Set it, or use search.metric=loss",
        "mfu": not config.hw.bf16_tflops and "hw.bf16_tflops. Set it, or use search.metric=speed",
        "trained_tokens_per_second_per_device": config.data.kind != "chat" and "data=chat. Use search.metric=speed",
        "tokens_per_second_per_device": config.unit != "tokens" and "a language model. Use search.metric=speed",
        "samples_per_second_per_device": config.unit != "samples" and "a video model. Use search.metric=speed",
    }
    if lacks.get(metric):
        raise Refusal(f"search.metric={metric} needs {lacks[metric]}.")


def next_runnable(
    search: Search, study: Study, folder: RunFolder, refused: list[Draw], pins: Pins
) -> tuple[Draw, Plan] | None:
    """Draws points until one can be planned, and returns it with its plan. The others are added to `refused`."""
    for _ in range(MAX_REFUSED):
        if not (draw := study.ask()):
            break
        try:
            plan = search.plan(draw, folder, pins)
            if is_too_large_to_start(plan):  # so that a dry run passes over it, as the search itself would
                raise Refusal(f"{plan.config.model.name} does not fit.")
            return draw, plan
        except Refusal as refusal:
            refused.append(replace(draw, reason=str(refusal)))
            study.tell(draw)
    return None


def why_refused(draw: Draw) -> str:
    return f"{' '.join(draw.overrides)}: {draw.reason}"
