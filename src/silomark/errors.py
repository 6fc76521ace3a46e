"""Errors that name a cause and a fix, and quote no secret or patient value."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class SilomarkError(Exception):
    """The base of every error that silomark raises on purpose."""


class StudyError(SilomarkError):
    """A setting is wrong, or does not fit the data or the model."""


class DataError(SilomarkError):
    """A site's data cannot be read without guessing. Shown at that site only."""


class ModelError(SilomarkError):
    """A model cannot be built, read, marked or judged."""


class RangeError(ModelError):
    """A tensor holds a value that encryption would corrupt."""


class OwnerKeyError(SilomarkError):
    """An owner key is damaged, or belongs to something else."""


class FileError(SilomarkError):
    """A file cannot be read or written."""


class ProtocolError(SilomarkError):
    """A message from another party is malformed or not allowed."""


class QuorumError(SilomarkError):
    """Too few sites answered for a sum to be made safely."""


class NetworkError(SilomarkError):
    """The engine between machines cannot be set up or started."""


class PrivacyError(SilomarkError):
    """A privacy guarantee cannot be given as asked, or a budget is spent."""


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or nothing."""
    by_fold = {option.casefold(): option for option in known}
    matches = get_close_matches(name.casefold(), by_fold, n=1)
    return f" Did you mean '{by_fold[matches[0]]}'?" if matches else ""


def require_extra(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise NetworkError(
            f"This needs the extra '{extra}'. In a clone, run: pip install \".[{extra}]\""
        )


def without_values(error: Exception) -> str:
    """Only our own messages are known to quote no patient."""
    if isinstance(error, SilomarkError):
        return str(error)
    where = "".join(traceback.format_tb(error.__traceback__))
    return f"Unexpected {type(error).__name__} at:\n{where}"
