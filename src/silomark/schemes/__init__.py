"""The published watermark schemes. Each is one file with a `Scheme`, named in `key.SCHEMES`."""

from importlib import import_module
from typing import TYPE_CHECKING

from silomark.errors import ModelError, nearest
from silomark.watermark.key import SCHEMES

if TYPE_CHECKING:
    from silomark.schemes.base import Scheme


def scheme_named(name: str) -> "type[Scheme]":
    if name not in SCHEMES:
        raise ModelError(f"Choose a scheme among {', '.join(SCHEMES)}.{nearest(name, SCHEMES)}")
    module, _, kind = SCHEMES[name].partition(":")
    found: type[Scheme] = getattr(import_module(f"{__name__}.{module}"), kind)
    return found
