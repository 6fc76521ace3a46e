"""Reads a study file, and words what is wrong with it."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from silomark.errors import StudyError, nearest
from silomark.files import StrPath, read_bounded
from silomark.study.settings import Section, Study, subsection

MAX_STUDY_BYTES = 16 << 20

AnySection = TypeVar("AnySection", bound=Section)


def load_study(path: StrPath) -> Study:
    """Read and check a study file. Paths in it are relative to the file."""
    return read_study(_text(Path(path)), Path(path).parent, str(path))


def read_study(text: str, folder: Path, source: str) -> Study:
    return parse_study(_settings(text, source), folder=folder, source=source)


def load_section(section: type[AnySection], path: Path) -> AnySection:
    return parse_section(section, _settings(_text(path), str(path)), str(path))


def _text(path: Path) -> str:
    try:
        return read_bounded(path, MAX_STUDY_BYTES, "a file of settings").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise StudyError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _settings(text: str, source: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StudyError(
            f"{source} is not valid TOML: {error}. Put text in straight quotes, write true and "
            "false in lower case, and use / in paths."
        ) from None


def parse_section(
    section: type[AnySection], settings: Mapping[str, Any], source: str = "the options"
) -> AnySection:
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        # A union reports once for each of its members: the first is enough.
        problems = {_place(e["loc"])[0]: _problem(e, section) for e in reversed(error.errors())}
        listed = "".join(f"\n  {where}: {what}" for where, what in reversed(problems.items()))
        raise StudyError(f"Fix these settings in {source}:{listed}") from None


def parse_study(
    settings: Mapping[str, Any], *, folder: Path = Path(), source: str = "the study"
) -> Study:
    """Check settings given as the study file would give them. Paths are relative to `folder`."""
    study = parse_section(Study, settings, source)

    def absolute(path: Path) -> Path:
        return (folder / Path(str(path).replace("\\", "/")).expanduser()).resolve()

    weights = {"weights": absolute(study.model.weights)} if study.model.weights else {}
    privacy = study.privacy
    if privacy and privacy.ledgers:
        privacy = privacy.model_copy(update={"ledgers": absolute(privacy.ledgers)})
    return study.model_copy(
        update={
            "sites": {name: absolute(path) for name, path in study.sites.items()},
            "model": study.model.model_copy(update=weights),
            "privacy": privacy,
        }
    )


def setting_names(section: type[BaseModel] = Study, prefix: str = "") -> list[str]:
    """Every setting's dotted name."""
    names = []
    for name, field in section.model_fields.items():
        nested = subsection(field)
        names += setting_names(nested, f"{prefix}{name}.") if nested else [prefix + name]
    return names


def _place(location: Sequence[int | str]) -> tuple[str, str]:
    """The dotted name of the setting at fault, and its last part."""
    pydantic_tag = re.compile(r".*\[.*|bool|int|float|str")
    parts = [str(part) for part in location if not pydantic_tag.fullmatch(str(part))] or ["study"]
    return ".".join(parts), parts[-1]


def _problem(error: Mapping[str, Any], whole: type[Section]) -> str:
    where, name = _place(error["loc"])
    if error["type"] == "missing":
        return "this setting is required."
    if error["type"] != "extra_forbidden":
        return f"{error['msg'].removeprefix('Value error, ')}."
    known = setting_names(whole)
    section = where.removesuffix(name)
    siblings = {k.removeprefix(section).split(".")[0] for k in known if k.startswith(section)}
    if elsewhere := [k for k in known if k.rsplit(".", 1)[-1] == name]:
        return f"unknown setting. Did you mean '{elsewhere[0]}'?"
    hint = nearest(name, siblings) or f" Those here are: {', '.join(sorted(siblings))}."
    return f"unknown setting.{hint}"
