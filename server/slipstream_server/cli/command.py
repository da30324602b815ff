"""What our commands have in common: a mistake ends in one line, not a traceback."""

import sys
from typing import NoReturn

import click

from slipstream_engine.errors import SetupError

SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100, "show_default": True}


def run_command(command: click.Command) -> NoReturn:
    try:
        sys.exit(command.main(prog_name=command.name, standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(command, error.format_message(), error.exit_code)
    except SetupError as error:
        _fail(command, str(error), 1)
    except click.Abort:
        sys.exit(130)


def _fail(command: click.Command, message: str, status: int) -> NoReturn:
    click.echo(f"{command.name}: error: {' '.join(message.split())}", err=True)
    sys.exit(status)
