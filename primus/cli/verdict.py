"""Shows the verdicts of `report --baseline`, in the terminal and on the report's page."""

from collections import Counter
from collections.abc import Sequence
from html import escape
from pathlib import Path

from primus.config.places import short_path
from primus.reports.baseline import Verdict
from primus.reports.findings import Tolerance
from primus.reports.page import html_table
from primus.terminal import Output, style_of

_STATUSES = {"pass": "pass", "fail": "fail", "incomplete": "warn"}


def conclusion(verdicts: Sequence[Verdict], tolerance: Tolerance) -> tuple[str, str]:
    """Returns the overall outcome (`pass`, `fail` or `incomplete`), and a sentence that sums up the verdicts."""
    counts = Counter(each.outcome for each in verdicts)
    outcome = "fail" if counts["fail"] else "incomplete" if any(each.lacks_evidence for each in verdicts) else "pass"
    words = {"fail": "failed", "pass": "passed", "unjudged": "not judged", "missing": "missing"}
    tally = ", ".join(f"{counts[name]} {word}" for name, word in words.items() if counts[name])  # type: ignore[index]
    limits = f"A run may be {tolerance.speed * 100:g}% slower, and its loss {tolerance.loss * 100:g}% apart."
    return outcome, f"{outcome.upper()} against the baseline: {tally}. {limits}"


def _status(verdict: Verdict) -> str:
    return "warn" if verdict.lacks_evidence else verdict.outcome


def _lines(verdict: Verdict) -> list[tuple[str, str]]:
    """Returns the lines that explain a verdict, each with the status that decides its colour."""
    against = [(f"against {short_path(Path(verdict.baseline))}", "skip")] if verdict.baseline else []
    findings = [(f"{each.what}: {each.detail}", "fail" if each.fails else "") for each in verdict.findings]
    differences = [(f"other {name}: {', '.join(found)}", "") for name, found in verdict.differences.items()]
    same = [("the same versions and environment", "skip")]
    is_same = any(each.what != "status" and each.is_compared for each in verdict.findings)
    is_same &= verdict.differences.keys().isdisjoint(("versions", "environment"))
    return [*against, *findings, *differences, *(same if is_same else [])]


def show_verdicts(verdicts: Sequence[Verdict], tolerance: Tolerance, output: Output) -> None:
    output.say()
    for verdict in verdicts:
        output.lines(output.wrapped(f"{verdict.outcome}: {verdict.run}", "", f"bold {style_of(_status(verdict))}"))
        output.lines(part for text, status in _lines(verdict) for part in output.wrapped(text, style=style_of(status)))
    outcome, sentence = conclusion(verdicts, tolerance)
    output.say()
    output.lines(output.wrapped(sentence, "", f"bold {style_of(_STATUSES[outcome])}"))


def verdict_section(verdicts: Sequence[Verdict], tolerance: Tolerance) -> str:
    outcome, sentence = conclusion(verdicts, tolerance)
    worst_first = sorted(verdicts, key=lambda each: ("fail", "missing", "unjudged", "pass").index(each.outcome))
    rows = [[each.run, each.outcome, "\n".join(text for text, _ in _lines(each))] for each in worst_first]
    table = html_table([["run", "verdict", "findings"], *rows], list(map(_status, worst_first)), range(0))
    return f'<h2 class="{_STATUSES[outcome]}">{escape(sentence)}</h2><div class="prose">{table}</div>'
