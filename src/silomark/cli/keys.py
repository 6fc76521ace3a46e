"""`key inspect`, `key protect` and `key export`."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import silomark
from silomark.cli.options import Force, Json
from silomark.cli.output import show
from silomark.errors import OwnerKeyError

_NEW_PASSPHRASE_VARIABLE = "SILOMARK_NEW_PASSPHRASE"

KeyFile = Annotated[Path, Argument(help="The owner key.")]


def ask_passphrase(key: Path) -> str | None:
    """Ask only if there is someone to ask. No option takes one: others could read it there."""
    from silomark.watermark.key_file import PASSPHRASE_VARIABLE, is_protected

    if PASSPHRASE_VARIABLE in os.environ or not sys.stdin.isatty() or not is_protected(key):
        return None
    return str(typer.prompt(f"Passphrase for {key}", hide_input=True, err=True))


def inspect(key: KeyFile, as_json: Json = False) -> None:
    """Say what a key is for, and print its commitment. Shows no secret."""
    found = silomark.inspect_key(key, passphrase=ask_passphrase(key))
    lines = [
        f"The {found.role}'s key for {found.owner}, "
        f"{'under a' if found.protected else 'with no'} passphrase.",
        f"Method {found.method}, in a model of {found.tensors} weight matrices "
        f"and {found.weights:,} weights.",
        f"Recipients: {', '.join(found.recipients) or 'none'}.",
        found.commitment_text.rstrip(),
    ]
    show(asdict(found), lines, as_json=as_json)


def protect(
    key: KeyFile,
    remove: Annotated[bool, Option("--remove", help="Take the passphrase off.")] = False,
    as_json: Json = False,
) -> None:
    """Put a key under a passphrase, typed or in SILOMARK_NEW_PASSPHRASE."""
    old, new = ask_passphrase(key), None if remove else _new_passphrase()
    silomark.protect_key(key, new, passphrase=old)
    done = "has no passphrase now" if remove else "is protected. A lost passphrase loses the key"
    show({"protected": not remove}, [f"{key} {done}."], as_json=as_json)


def _new_passphrase() -> str:
    if given := os.environ.get(_NEW_PASSPHRASE_VARIABLE):
        return given
    if not sys.stdin.isatty():
        raise OwnerKeyError(f"Run this in a terminal, or set {_NEW_PASSPHRASE_VARIABLE}.")
    return str(typer.prompt("New passphrase", hide_input=True, confirmation_prompt=True, err=True))


def export(
    key: KeyFile,
    out: Annotated[Path, Option(help="Where to write the judge's key.")],
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a judge's key, which verifies the mark but cannot trace a copy."""
    silomark.export_judge_key(key, out, passphrase=ask_passphrase(key), force=force)
    line = f"Wrote {out}. It can also erase or forge the mark, so give it to the judge alone."
    show({"out": str(out)}, [line], as_json=as_json)
