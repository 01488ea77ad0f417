"""The command without a verb: it composes a run or a sweep from overrides, and shows or starts it."""

from collections.abc import Sequence

from primus import api
from primus.cli.arguments import Parser
from primus.cli.execution import carry_out, carry_out_search, carry_out_sweep
from primus.cli.info import TOPICS, config_text, help_text, show_info
from primus.cli.verbs import VERBS
from primus.config.completion import complete
from primus.config.groups import Catalog
from primus.config.sweeps import sweep_name
from primus.errors import Refusal, did_you_mean
from primus.jobs.search.compose import find_search
from primus.plugins import exists
from primus.terminal import DONE, PROGRAM, Output


def run(arguments: Sequence[str]) -> int:
    flags = _parser().parse_intermixed_args(arguments)
    if flags.shell_completion:
        complete(flags.overrides, [*VERBS, "mad"])
        return DONE
    _refuse_mistyped_verb(arguments)
    sources = {"config_dirs": flags.config_dir, "config_name": flags.config_name}
    catalog = Catalog.with_dirs(flags.config_dir, flags.config_name, multirun=flags.multirun)
    if flags.help:
        print(help_text(catalog))
        return DONE
    if flags.package and not flags.cfg:
        raise Refusal("--package picks a part of what --cfg job prints. Add --cfg job.")
    if search := flags.multirun and find_search(flags.overrides, catalog):
        requests = [search.request(search.space.first)]
    elif flags.multirun:
        requests = api.compose_sweep(flags.overrides, **sources)
    else:
        requests = [api.compose(flags.overrides, **sources)]
    if flags.info:
        show_info(flags.info, requests[0], catalog, Output())
        return DONE
    if flags.cfg:
        print("---\n".join(config_text(request.config, flags.package) for request in requests), end="")
        return DONE
    output = Output(as_json=requests[0].config.format == "json")
    if search:
        return carry_out_search(search, output)
    if flags.multirun:
        return carry_out_sweep(api.check_sweep(requests, sweep_name(flags.overrides)), output)
    return carry_out(api.check(requests[0]), output)


def _refuse_mistyped_verb(arguments: Sequence[str]) -> None:
    if arguments and exists("tasks", arguments[0]):
        raise Refusal(f"{arguments[0]} is a task, and not a verb. Write task={arguments[0]}; see --help.")
    if arguments and arguments[0].isalpha() and (hint := did_you_mean(arguments[0], [*VERBS, "mad"])):
        raise Refusal(f"{arguments[0]} is not a verb.{hint}")


def _parser() -> Parser:
    """Returns a parser for the flags that Hydra has."""
    parser = Parser(PROGRAM, add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("overrides", nargs="*")
    add("-h", "--help", action="store_true")
    add("-m", "--multirun", action="store_true")
    add("-c", "--cfg", choices=["job", "all"])
    add("-p", "--package")
    add("--resolve", action="store_true")  # the config is always resolved
    add("-i", "--info", nargs="?", const="all", choices=TOPICS)
    add("-cd", "--config-dir", "-cp", "--config-path", action="append", default=[])
    add("-cn", "--config-name")
    add("-sc", "--shell-completion", action="store_true")
    return parser
