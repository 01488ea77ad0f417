"""The command that composes runs from overrides, and shows or starts them."""

import sys
from collections.abc import Sequence

from primus.cli.arguments import PROGRAM, Parser
from primus.cli.help import help_text
from primus.cli.output import DONE, Output
from primus.cli.single import carry_out
from primus.cli.sweep import run_sweep
from primus.config.compose import Request, compose_over_site
from primus.config.files import site_overrides
from primus.config.groups import Catalog
from primus.config.overrides import Override, expand
from primus.config.sweeps import sweep_name, sweep_points
from primus.errors import Refusal
from primus.hardware.match import detect_option
from primus.plan.implied import implied_by_weights
from primus.plan.settle import settle
from primus.runs.folder import config_yaml


def run(arguments: Sequence[str]) -> int:
    parser = Parser(PROGRAM, add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; the config is always resolved
    parser.add_argument("-cd", "--config-dir", action="append", default=[])
    flags = parser.parse_intermixed_args(arguments)
    catalog = Catalog.with_dirs(flags.config_dir)
    if flags.help:
        print(help_text(catalog))
        return DONE

    name = sweep_name(flags.overrides)
    if name is not None and not flags.multirun:
        raise Refusal(f"sweep={name} is several runs. Add -m.")
    points = (
        sweep_points(flags.overrides, catalog) if flags.multirun else expand(flags.overrides, catalog, multirun=False)
    )
    site = site_overrides(catalog)
    requests = [_request(site, point, catalog) for point in points]
    if flags.cfg:
        takes_any = "utf" in (sys.stdout.encoding or "utf-8").lower()
        print("---\n".join(config_yaml(request.config, escaped=not takes_any) for request in requests), end="")
        return DONE
    output = Output(as_json=requests[0].config.format == "json")
    if flags.multirun:
        return run_sweep(name, [list(map(str, point)) for point in points], requests, output)
    return carry_out(settle(requests[0]), output)


def _request(site: Sequence[Override], typed: Sequence[Override], catalog: Catalog) -> Request:
    overrides = [*implied_by_weights(typed, catalog), *typed]
    return compose_over_site(site, overrides, catalog, lambda: detect_option(catalog))
