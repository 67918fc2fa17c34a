"""The `kernelfarm` program: finds the command, runs it, and turns expected failures into an exit status."""

import importlib
import sys
from typing import Annotated

import typer

from .. import __version__
from ..runtime.errors import Error

_LAB_COMMANDS = (
    *("tracker", "device", "status", "dashboard", "drain", "release", "cancel", "forget"),
    *("lab", "token", "revoke", "join"),
)
# The module of each, within this package. It has a function named `command`.
COMMANDS = {
    **{name: name for name in ("tune", "build", "show", "run", "report", "export")},
    "import": "import_records",
    **{name: f"lab.{name}" for name in _LAB_COMMANDS},
    "targets": "targets",
}

FAILED, INTERRUPTED = 1, 130


def main() -> None:
    try:
        _run(sys.argv[1:])
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _run(arguments: list[str]) -> None:
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_program)
    # Importing only the command asked for keeps start-up short; help and misspellings need them all.
    for name in [name for name in COMMANDS if [name] == arguments[:1]] or COMMANDS:
        app.command(name)(importlib.import_module(f"{__package__}.{COMMANDS[name]}").command)
    app(arguments, prog_name="kernelfarm")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kernelfarm {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    """Build, measure and tune tensor kernels, on this machine or on a lab of devices."""
