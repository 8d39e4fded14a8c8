"""What the commands print. It is all plain text, so a name or a log line can't be taken for markup or an escape."""

import contextlib
import math
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import typer

from router.units import format_duration, format_size

NOTHING = "-"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: str = "", *, err: bool = False, newline: bool = True, dim: bool = False) -> None:
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    typer.echo(typer.style(text, dim=True) if dim else text, err=err, nl=newline)


def say_exactly(text: str) -> None:
    """For a model's answer, which a file or a pipe gets as it was written."""
    if sys.stdout.isatty():
        say(text.replace("\r", ""), newline=False)
    else:
        typer.echo(text.encode(errors="backslashreplace"), nl=False)


def fail(message: str) -> NoReturn:
    say(message, err=True)
    raise typer.Exit(1)


@contextlib.contextmanager
def failing_on(*kinds: type[Exception]) -> Iterator[None]:
    """For exceptions whose text is a message to the user."""
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has had enough, as `head` does, and typer exits without a word
    except kinds as error:
        fail(f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error))


def table(rows: Sequence[Sequence[str]]) -> None:
    """Nothing is wrapped or cut to the terminal's width, so that names can be copied and lines searched."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip())


def size(size_bytes: float | None, otherwise: str = NOTHING) -> str:
    return format_size(size_bytes) if size_bytes and math.isfinite(size_bytes) else otherwise


def duration(seconds: float | None, otherwise: str = NOTHING) -> str:
    return format_duration(seconds) if seconds is not None and math.isfinite(seconds) else otherwise
