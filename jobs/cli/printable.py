"""`echo`, which commands print through so that no secret or control character reaches the terminal."""

import click

from ..files.printable import printable


def echo(*lines: str, err: bool = False) -> None:
    """Print lines without their secrets and control characters."""
    for line in lines:
        click.echo(printable(line), err=err)
