"""Writes a study as commented TOML. The comments are the settings' own descriptions."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from silomark.study.settings import Section, Study

# Shown even at their defaults, because users reach for them first.
_ALWAYS = {
    "model": ("kind", "hidden"),
    "training": ("rounds", "local_epochs", "fraction"),
    "aggregation": ("min_sites",),
    "watermark": ("enabled", "method", "fingerprints"),
    "privacy": ("level", "delta"),
    "guard": ("enabled",),
}


def study_text(study: Study, left_out: Mapping[str, str]) -> str:
    """`left_out` gives the reason for each column that the model does not see."""
    lines = ["# A silomark study. docs/study-file.md lists every setting.", ""]
    lines += _settings(study, ("owner", "seed"))
    lines += ["", "[sites]", _comment(Study.model_fields["sites"].description)]
    lines += [_pair(site, path) for site, path in study.sites.items()]
    for name in ("data", "model", "training", "aggregation", "watermark", "privacy", "guard"):
        if (section := getattr(study, name)) is None:
            continue
        shown = {*_ALWAYS.get(name, ()), *section.model_dump(exclude_defaults=True)} - {"features"}
        if name == "model" and section.kind != "mlp":
            shown.remove("hidden")
        lines += ["", f"[{name}]", *_settings(section, list(shown))]
        if name == "aggregation" and "mode" not in shown:  # Left open, so that it suits the mark.
            meaning, setting = _settings(section, ["mode"])
            lines += [meaning, f"# {setting}"]
        if name == "data" and section.features:
            lines += ["", "[data.features]", *_features(section.features, left_out)]
    return "\n".join(lines) + "\n"


def section_text(section: Section) -> str:
    return "\n".join(_settings(section, list(type(section).model_fields))) + "\n"


def _settings(section: Section, names: Sequence[str]) -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        if name in names and getattr(section, name) is not None:
            yield from (_comment(field.description), _pair(name, getattr(section, name)))


def _features(features: Mapping[str, Any], left_out: Mapping[str, str]) -> Iterator[str]:
    yield _comment(
        'Each input column, as "number" or a list of categories. Every party sees this list.'
    )
    yield from (_pair(name, kind) for name, kind in features.items() if name not in left_out)
    for name, reason in left_out.items():
        yield _comment(f"Left out {toml_value(name)}: {reason}.")
        if name in features:
            yield f"# {_pair(name, features[name])}"


def _comment(text: str | None) -> str:
    printable = re.sub(r"[\x00-\x1f\x7f]", " ", (text or "").replace("`", ""))
    return textwrap.fill(printable, 100, initial_indent="# ", subsequent_indent="# ")


def _pair(name: str, value: Any) -> str:
    key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else toml_value(name)
    return f"{key} = {toml_value(value)}"


def toml_value(value: Any) -> str:
    if isinstance(value, Section):
        return toml_value(value.model_dump(exclude_defaults=True))
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_pair(name, item) for name, item in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    # JSON's strings, numbers and booleans are TOML's too, but for one control character.
    plain = value.as_posix() if isinstance(value, PurePath) else value
    return json.dumps(plain, ensure_ascii=False).replace("\x7f", "\\u007f")
