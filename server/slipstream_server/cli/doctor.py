"""The `slipstream doctor` command."""

import click

from slipstream_engine.errors import SetupError
from slipstream_server.cli.doctor_checks import System, examine

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@click.command(short_help="Check that this machine can serve.")
def doctor() -> None:
    """Check that this machine can serve, and say how to fix what is wrong.

    Run it as the user who will serve. It opens no chip and uses no network, so it is safe beside
    a running server. The exit status is 1 if a check fails.

    \b
    Example:
      slipstream doctor
    """
    findings = examine(System.current())
    width = max(map(len, findings))
    for subject, finding in findings.items():
        level = click.style(f"{finding.level:4}", fg=_COLOURS[finding.level])
        click.echo(f"{level}  {subject:{width}}  {finding.fact}")
        if finding.remedy:
            click.echo(f"{'':{width + 8}}{finding.remedy}")
    if failed := [subject for subject, finding in findings.items() if finding.level == "fail"]:
        raise SetupError(f"these checks failed: {', '.join(failed)}")
