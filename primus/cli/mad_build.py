"""`mad build`: builds the image that the recipes run in, and writes the manifest."""

import argparse
import shlex
from collections.abc import Sequence

from primus.config.places import short_path
from primus.config.schema import Config
from primus.errors import Refusal
from primus.mad.context import Context
from primus.mad.image import Built, Image, describe_image, image_for, write_manifest
from primus.mad.recipes import Entry
from primus.tasks.summary import duration
from primus.terminal import Output


def build(entries: Sequence[Entry], context: Context, flags: argparse.Namespace, output: Output) -> None:
    """Builds one image for all the recipes, which can share it since it holds no model and no GPU's settings."""
    config = entries[0].config
    image, count = image_for(config, context.build_arguments, flags.registry), len(entries)
    if image is None:
        warn_of_unused(config, context, flags, output)
    if config.container.name == "none":
        output.say("These runs have no container, so there is nothing to build.")
        output.document({})
        return
    output.say(f"One image for {f'{count} recipes' if count > 1 else entries[0].name}", "bold")
    if image is None:
        output.say(f"{config.container.image} was given as the image, so there is nothing to build.")
    if config.dry_run:
        output.document({"commands": show_commands(image, flags, output, rebuild=True) if image else []})
        output.say("\nThis was a dry run: nothing was written or started.")
        return
    built = provide(image, flags, output, rebuild=True) if image else Built(config.container.image or "")
    output.document(write_manifest(flags.manifest_output, entries, built, image, context))
    output.rows([("manifest", short_path(flags.manifest_output))])


def warn_of_unused(config: Config, context: Context, flags: argparse.Namespace, output: Output) -> None:
    """Warns of build settings that have no effect because no image is built.

    They are not refused, so that one context file can serve both a rehearsal and the real run.
    """
    bare = config.container.name == "none"
    keys = ["docker_build_arg", *(["docker_mounts", "MAD_CONTAINER_IMAGE"] if bare else [])]
    for name in filter((context.document | {"--registry": flags.registry}).get, [*keys, "--registry"]):
        output.warn(f"{name} has no effect, since {'there is no container' if bare else 'the image is not built'}.")


def provide(image: Image, flags: argparse.Namespace, output: Output, *, rebuild: bool) -> Built:
    """Builds the image unless it is already there and `rebuild` is false, and returns its description."""
    if flags.manifest_output.is_dir():
        raise Refusal(f"--manifest-output {flags.manifest_output} is a folder. Give a file's name.")

    def on_command(command: list[str]) -> None:
        doing = shlex.join(command) if flags.verbose else " ".join(command[:2])
        output.rows([("running", f"{doing}  (its log is {short_path(image.log)})")])

    on_line = output.say if flags.live_output else lambda line: None
    seconds = image.make(on_command, on_line, rebuild=rebuild, use_cache=not flags.clean_docker_cache)
    built = describe_image(image, seconds)
    how = "already there" if seconds is None else f"built in {duration(seconds)}"
    output.rows([("image", f"{built.docker_image}, on {image.base}; {how}")])
    if image.file and image.engine != "apptainer":
        output.rows([("for nodes", short_path(image.file))])
    return built


def show_commands(image: Image, flags: argparse.Namespace, output: Output, *, rebuild: bool) -> list[str]:
    commands = list(map(shlex.join, image.commands(rebuild=rebuild, use_cache=not flags.clean_docker_cache)))
    if commands:
        output.say(f"\nCommands that build it on {image.base}", "bold")
        output.say("\n".join(commands))
    return commands
