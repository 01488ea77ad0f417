"""The command that composes runs from overrides, and shows or starts them."""

import functools
from collections.abc import Sequence

from primus.cli.arguments import PROGRAM, Parser
from primus.cli.help import help_text
from primus.cli.output import DONE, Output
from primus.cli.single import carry_out
from primus.config.compose import compose
from primus.config.files import site_overrides
from primus.config.groups import Catalog
from primus.config.overrides import expand
from primus.hardware.match import detect_option
from primus.plan.settle import settle
from primus.runs.folder import config_yaml


def run(arguments: Sequence[str]) -> int:
    parser = Parser(PROGRAM, add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; the config is always resolved
    parser.add_argument("-cd", "--config-dir", action="append", default=[])
    flags = parser.parse_intermixed_args(arguments)
    catalog = Catalog.with_dirs(flags.config_dir)
    if flags.help:
        print(help_text(catalog))
        return DONE

    (overrides,) = expand(flags.overrides, catalog, multirun=False)
    request = compose([*site_overrides(catalog), *overrides], catalog, functools.partial(detect_option, catalog))
    if flags.cfg:
        print(config_yaml(request.config), end="")
        return DONE
    return carry_out(settle(request), Output(as_json=request.config.format == "json"))
