"""How every command prints, shows progress and fails."""

import json
import logging
import os
import re
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any

import typer

from silomark.errors import SilomarkError

if TYPE_CHECKING:
    from silomark.jobs.deployed.party import Status

NEGATIVE, FAILURE = 1, 2
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def say(*lines: str, error: bool = False) -> None:
    """Print text that may quote a file, with nothing in it that a terminal would obey."""
    for line in lines:
        print(_CONTROL.sub("?", line), file=sys.stderr if error else sys.stdout)


def show(fields: Mapping[str, Any], lines: Iterable[str], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields))
    else:
        say(*lines)
    say(*(f"WARNING: {warning}" for warning in fields.get("warnings", ())), error=True)


def command(*words: object) -> str:
    return shlex.join(["silomark", *map(str, words)])


def show_status(status: "Status", *, as_json: bool) -> None:
    lines = [f"{status.stage} It is {'running' if status.running else 'not running'}."]
    if status.rounds is not None:
        lines.append(f"Rounds done: {status.rounds_done} of {status.rounds}.")
    if status.fingerprint is not None:
        lines.append(f"Fingerprint: {status.fingerprint}")
    lines += [f"  {site}: {'present' if here else 'absent'}" for site, here in status.sites.items()]
    lines += [*status.log, *([f"Next: {command(*status.next)}"] if status.next else [])]
    show(status.model_dump(mode="json"), lines, as_json=as_json)


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), error=True)


@contextmanager
def following_the_log() -> Iterator[None]:
    """For commands that run as a service, which is stopped by SIGTERM."""
    logger, handler = logging.getLogger("silomark"), _ToTerminal()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        signal.signal(signal.SIGTERM, before)


def exiting_cleanly(action: Callable[..., None]) -> Callable[..., None]:
    """Make every failure exit 2, so that none is mistaken for a negative verdict."""

    @wraps(action)
    def run(**options: Any) -> None:
        try:
            action(**options)
            return
        except typer.Exit:
            raise
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(FAILURE) from None
        except KeyboardInterrupt:
            message = "Interrupted." + (" Carry on with --resume." if "resume" in options else "")
        except SilomarkError as error:
            message = str(error)
        except MemoryError:
            message = "Out of memory. Use a smaller model, fewer rows or fewer workers."
        except Exception as error:
            traceback.print_exc()
            message = f"Unexpected {type(error).__name__}; the trace above shows where."
        say(f"Error: {message}", error=True)
        if options.get("as_json"):
            print(json.dumps({"error": message}))
        raise typer.Exit(FAILURE)

    return run


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on stderr. In a log, where nothing can be redrawn, a line for each tenth."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=None)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if not console.is_terminal and done and 10 * done // total > 10 * (done - 1) // total:
            say(f"{title}: {done} of {total}", error=True)

    if console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance
