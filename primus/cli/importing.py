"""The `import` verb."""

import argparse
import os
import shlex
from pathlib import Path

from primus import api
from primus.config.compose import MISSING
from primus.config.groups import EXPERIMENT, shipped
from primus.config.places import short_path
from primus.errors import Refusal, counted
from primus.importing import experiment_text, translate
from primus.io.files import write_atomically
from primus.terminal import DONE, PROGRAM, Output

_USUAL_FOLDER = Path("conf", EXPERIMENT)


def import_file(flags: argparse.Namespace) -> int:
    source, output = flags.file.expanduser(), Output(as_json=flags.json)
    translation = translate(source)
    text, to = experiment_text(translation, source.name), _destination(flags.to, source, translation.choices)
    if os.path.lexists(to) and not (to.is_file() and to.read_bytes() == text.encode()):
        raise Refusal(f"{short_path(to)} exists, and differs. Remove it, or choose another file with --to.")
    to.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(to, text)

    word = f"+{EXPERIMENT}={to.stem if to.parent == shipped('conf') / EXPERIMENT else short_path(to)}"
    output.say(f"Wrote {short_path(to)}", "bold")
    if translation.left:
        output.say(f"\nNot carried over ({counted(len(translation.left), 'setting')}):", "bold")
    for reason, names in translation.left_by_reason().items():
        output.lines([*output.wrapped(", ".join(names)), *output.wrapped(reason, "      ", "dim")])
    hw = [] if "hw" in translation.choices else ["hw=mi300x"]
    try:
        api.plan([word, *hw])
    except Refusal as refusal:
        output.warn(f"As it stands, it would be refused{' on one node of MI300X' if hw else ''}: {refusal}")
    model = ["model=NAME"] if translation.choices["model"] == MISSING else []
    output.say(f"\nNext: {PROGRAM} {shlex.join([word, *model, *hw])} task=plan")
    output.document({"file": str(to), "override": word, "not_carried": translation.left})
    return DONE


def _destination(chosen: Path | None, source: Path, choices: dict[str, str]) -> Path:
    """Returns the file to write. Its name includes the backend and the GPU, since AMD's files share their names."""
    to = (chosen or _USUAL_FOLDER).expanduser().absolute()
    name = f"{choices['backend']}_{choices['hw']}_{source.stem}" if "hw" in choices else source.stem
    return to if to.suffix.lower() in (".yaml", ".yml") and not to.is_dir() else to / f"{name}.yaml"
