"""A search: a sweep whose next point depends on how the earlier ones did. Its folder is all the state there is."""

import contextlib
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from primus.config.convert import updated
from primus.config.groups import Catalog
from primus.config.places import absolute, short_path
from primus.config.schema import Config, Request
from primus.config.search_space import Params, Space
from primus.errors import Refusal, RunFailure, counted
from primus.jobs.run import Observer, run
from primus.jobs.status import ASK_SECONDS, observe
from primus.jobs.study import Progress, Study, is_minimised, result_field
from primus.jobs.sweep import check_root, in_folder
from primus.launchers import read_ticket, write_ticket
from primus.plan.estimate import Plan
from primus.plan.requests import requests_for
from primus.plan.resolve import resolve
from primus.plugins import launcher_of, task_of
from primus.runs.files import write_json
from primus.runs.folder import FollowedFolder, RunFolder, StopRequest, create_new, default_dir
from primus.runs.result import Result, read_result
from primus.runs.search import PRUNED, Best, Command, Draw, SearchRecord, is_search, read_search, write_search
from primus.runs.sweep import is_incidental, is_sweep, write_points
from primus.terminal import PROGRAM

MAX_REFUSED = 200
"""In a row. Then no point is taken to be left."""
_NOT_OF_ONE_RUN = ("search.", "run.dir", "format", "dry_run", "launcher.parallel")


@dataclass(frozen=True)
class Search:
    command: Command
    catalog: Catalog
    space: Space
    config: Config
    """Of one point, for the settings that all share."""

    def request(self, params: Params) -> Request:
        return requests_for([self.space.point(params)], self.catalog)[0]

    def plan(self, draw: Draw, folder: RunFolder) -> Plan:
        request = in_folder(self.request(draw.params), folder, " ".join(draw.overrides))
        _check_metric(request.config)
        return resolve(replace(request, config=updated(request.config, {"launcher.wait": False})))

    @property
    def shared(self) -> list[str]:
        return [each for each in map(str, self.space.fixed) if not is_incidental(each)]

    def command_of(self, draw: Draw) -> str:
        flags = [word for folder in self.catalog.user_dirs for word in ("--config-dir", short_path(folder))]
        flags += ["--config-name", name] if (name := self.catalog.config_name) else []
        kept = [each for each in self.space.point(draw.params) if not each.key.startswith(_NOT_OF_ONE_RUN)]
        off = [] if any(each.key == "search.name" for each in self.space.fixed) else ["search=none"]  # a file's
        return f"{PROGRAM} {shlex.join([*flags, *(each.as_typed for each in kept), *off])}"


def find_search(arguments: Sequence[str], catalog: Catalog) -> Search | None:
    """None for a plain sweep."""
    space = Space.of(arguments, catalog)
    if not (config := requests_for([space.point(space.first)], catalog)[0].config).searches:
        return None
    space.check()
    if not task_of(config).trains or config.rehearse:
        raise Refusal("A search judges runs of task=train. To compare plans or anything else, leave search= out.")
    unordered = [each for each in space.dimensions if not (each.interval or each.is_ordered)]
    others = [space.first | {each.key: index} for each in unordered for index in range(1, len(each.values))]
    requests_for([space.point(each) for each in others], catalog)  # a misspelt option refuses the search
    last = {each.partition("=")[0].lstrip("+~"): each for each in arguments}
    command = Command(list(last.values()), list(map(str, catalog.user_dirs)), catalog.config_name, str(Path.cwd()))
    return Search(command, catalog, space, config)


def root_of(search: Search) -> Path:
    return Path(absolute(chosen)) if (chosen := search.config.run.dir) else default_dir("search")


def check_search(search: Search) -> Plan | None:
    """Nothing is written. For a new search, it returns the plan of the first trial."""
    record = _record(search, root := root_of(search))
    if record.trials:
        return None
    if found := _next_runnable(search, Study(search.space, search.config), RunFolder(root / "0"), record.refused):
        return found[1]
    raise Refusal(f"No point of this search can run. The first, {_why_refused(record.refused[0])}")


def run_search(search: Search, observer: Observer) -> tuple[Path, SearchRecord]:
    """Until it has its trials, or is interrupted. Returns its folder, and its record."""
    root = root_of(search)
    root = root if search.config.run.dir else create_new(root)
    root.mkdir(parents=True, exist_ok=True)
    with (folder := FollowedFolder(root)).lock():
        folder.stop_file.unlink(missing_ok=True)
        driver = _Driver(search, folder, observer)
        try:
            driver.run()
        except KeyboardInterrupt:
            place = shlex.quote(short_path(folder.path))
            observer.say(f"\nInterrupted. Trials in a queue go on; `cancel {place}` stops them.")
    return folder.path, driver.record


def _record(search: Search, root: Path) -> SearchRecord:
    space = sorted([*search.shared, *map(str, search.space.dimensions)])
    record = SearchRecord(search.command, result_field(search.config), space)
    if not is_search(root):
        if is_sweep(root):
            raise Refusal(f"{root} holds a sweep, not a search. Choose another run.dir.")
        check_root(root)
        return record
    earlier = read_search(root)
    was, now = ({*each.space, f"search.metric={each.metric}"} for each in (earlier, record))
    if was != now:
        raise Refusal(
            f"{root} holds a search with {', '.join(sorted(was - now)) or 'nothing'} where this one has "
            f"{', '.join(sorted(now - was)) or 'nothing'}, so their trials do not compare. Choose another run.dir."
        )
    return replace(earlier, command=search.command)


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


def _next_runnable(search: Search, study: Study, folder: RunFolder, refused: list[Draw]) -> tuple[Draw, Plan] | None:
    for _ in range(MAX_REFUSED):
        if not (draw := study.ask()):
            break
        try:
            return draw, search.plan(draw, folder)
        except Refusal as refusal:
            refused.append(replace(draw, reason=str(refusal)))
            study.tell(draw)
    return None


def _why_refused(draw: Draw) -> str:
    return f"{' '.join(draw.overrides)}: {draw.reason}"


class _Driver:
    """A trial is recorded before its folder is made, and judged from its folder, so a kill at any time loses none."""

    def __init__(self, search: Search, root: RunFolder, observer: Observer) -> None:
        self._search, self._root, self._observer = search, root, observer
        self.record = _record(search, root.path)
        self._study = Study(search.space, search.config, len(self.record.trials) + len(self.record.refused))
        self._progress: dict[int, Progress] = {}
        self._is_interrupted = self.record.is_spent = False

    def run(self) -> None:
        trials, settings = self.record.trials, self._search.config.search
        self._observer.say(f"Search in {short_path(self._root.path)}: {counted(settings.trials, 'trial')}", "bold")
        self._save()
        for number in self._recall():
            if not self._is_ending:
                self._start(number, self._search.plan(trials[number], self._folder(number)))
        while not self._is_ending:
            has_room = len(self._open) < self._search.config.launcher.parallel
            if has_room and len(trials) < settings.trials and not self.record.is_spent:
                self._start_another()
            elif self._open:
                time.sleep(ASK_SECONDS)
                self._look_at(self._open)
            else:
                return

    @property
    def _open(self) -> list[int]:
        return [number for number, trial in enumerate(self.record.trials) if not trial.outcome]

    @property
    def _is_ending(self) -> bool:
        return self._is_interrupted or self._root.stop_request() is not None

    def _folder(self, number: int) -> RunFolder:
        return RunFolder(self._root.path / str(number))

    def _recall(self) -> list[int]:
        """Tells the study of the earlier draws. Returns the trials that were interrupted."""
        for draw in self.record.refused:
            self._study.recall(draw)
            self._study.tell(draw)
        for number, trial in enumerate(self.record.trials):
            self._study.recall(trial)
            self._report(number)
            if trial.outcome:
                self._study.tell(trial)
        interrupted = [number for number in self._open if not self._needs_no_start(self._folder(number))]
        self._look_at([number for number in self._open if number not in interrupted])
        return interrupted

    def _needs_no_start(self, folder: RunFolder) -> bool:
        """Whether it is still queued or running, or has ended by itself."""
        if not folder.holds_run():
            return False
        if not read_ticket(folder) and (ticket := launcher_of(self._search.config).lost_ticket(folder)):
            write_ticket(folder, ticket)
        if (read_ticket(folder) or folder.is_locked()) and observe([folder])[0].is_live:
            return True
        status, request = read_result(folder).status, folder.stop_request()
        return status == "completed" or (request.cause == PRUNED if request else status == "failed")

    def _start_another(self) -> None:
        trials, refused = self.record.trials, self.record.refused
        before = len(refused)
        found = _next_runnable(self._search, self._study, self._folder(len(trials)), refused)
        if new := refused[before:]:
            points = counted(len(new), "point")
            self._observer.say(f"No trial is spent on {points} that cannot run, such as {_why_refused(new[0])}", "dim")
        if found:
            trials.append(found[0])
        else:
            self.record.is_spent = True
            self._observer.warn(f"No other point can run, so the search ends with {counted(len(trials), 'trial')}.")
        self._save()
        if found:
            self._start(len(trials) - 1, found[1])

    def _start(self, number: int, plan: Plan) -> None:
        """One that runs here returns when it has ended. What keeps one trial from starting would keep them all."""
        observer, trial = self._observer, self.record.trials[number]
        self._folder(number).logs.mkdir(parents=True, exist_ok=True)
        write_json(self._folder(number).point_file, {"overrides": [*self._search.shared, *trial.overrides]})
        if launcher_of(plan.config).queues(plan.config):
            if not number:
                observer.starting(plan)
            observer.say(f"[{number}] {' '.join(trial.overrides)}: job {run(plan, Observer()).job_id}")
            return
        observer.say(f"\n[{number}] ", "bold")
        self._judge(number, run(plan, observer, watch=partial(self._prune_if_hopeless, number)))

    def _look_at(self, numbers: Sequence[int]) -> None:
        folders = list(map(self._folder, numbers))
        if gone := [each for each in folders if not each.holds_run()]:
            raise RunFailure(f"{gone[0].path} was moved or removed. `resume {self._root.path}` runs it again.")
        for number, seen in zip(numbers, observe(folders), strict=True):
            if seen.is_live:
                self._prune_if_hopeless(number)
            else:
                self._judge(number, seen.result)

    def _report(self, number: int) -> bool:
        """Whether there is anything new to judge the trial by."""
        folder, trial = self._folder(number), self.record.trials[number]
        if number not in self._progress and folder.metrics_file.exists():
            with contextlib.suppress(Refusal):
                self._progress[number] = Progress(folder, max(read_result(folder).steps, 1), self.record.metric)
        parts = list(self._progress[number].new_parts()) if number in self._progress else []
        for part, value in parts:
            self._study.report(trial, part, value)
        return bool(parts) or (number in self._progress and self._progress[number].has_diverged)

    def _prune_if_hopeless(self, number: int) -> None:
        is_due = self._report(number) and self._search.config.search.prune and not self._folder(number).stop_request()
        if is_due and (self._progress[number].has_diverged or self._study.is_hopeless(self.record.trials[number])):
            self._folder(number).request_stop(StopRequest(PRUNED))

    def _judge(self, number: int, result: Result) -> None:
        """Of a trial that has ended. One that was stopped with the whole search stays open."""
        trial, request = self.record.trials[number], self._folder(number).stop_request()
        is_pruned = request is not None and request.cause == PRUNED
        self._is_interrupted |= request is not None and not is_pruned and request.cause != "cancelled"
        if result.status == "completed":
            trial.outcome, trial.value = "completed", getattr(result, self.record.metric)
        elif self._is_ending and not is_pruned:
            return
        else:
            trial.outcome = "pruned" if is_pruned else "stopped" if result.status == "stopped" else "failed"
            trial.reason = result.reason
        self._report(number)
        self._study.tell(trial)
        self._save()
        ending = trial.reason or trial.outcome if trial.value is None else f"{self.record.metric} {trial.value:.6g}"
        self._observer.say(f"[{number}] {' '.join(trial.overrides)}: {ending}", "bold")

    def _save(self) -> None:
        record, root = self.record, self._root.path
        if values := {number: each.value for number, each in enumerate(record.trials) if each.value is not None}:
            pick: Callable[..., int] = min if is_minimised(record.metric) else max
            best = pick(values, key=values.get)
            record.best = Best(best, values[best], self._search.command_of(record.trials[best]))
        write_search(root, record)
        write_points(root, [[*self._search.shared, *each.overrides] for each in record.trials])
