"""The four apps. Each reads its section of `config.yml`, and writes to the output folder."""

import inspect
import json
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

import silomark
from silomark.errors import StudyError, without_values
from silomark.featurecloud.protocol import Relay
from silomark.files import read_bounded, write_atomic

APPS = ("train", "mark", "privatize", "sanitize")
_MAX_CONFIG_BYTES = 1 << 20
_PATHS = ("model", "key", "study", "data", "test", "reference")


def _local(app: str, relay: Relay, source: Path, out: Path, **settings: Any) -> None:
    """Each participant works on its own copy, and nothing is sent."""
    settings = {"model": "model.safetensors"} | settings
    settings |= {name: source / settings[name] for name in _PATHS if name in settings}
    if app == "mark":  # The key gains its recipients, and the input cannot be written to.
        if "key" in settings:
            write_atomic(out / "owner.key", settings["key"].read_bytes(), private=True)
        settings["key"] = out / "owner.key"
    name = settings["model"].name if app != "privatize" else "model.safetensors"
    job = getattr(silomark, app)
    done = _called(partial(job, out=out / name), app, settings)
    fields = asdict(done) if is_dataclass(done) else done.model_dump()  # type: ignore[arg-type]
    write_atomic(out / f"{app}.json", json.dumps(fields, indent=1).encode())


def _called(job: Callable[..., Any], app: str, settings: dict[str, Any]) -> Any:
    try:
        inspect.signature(job).bind(**settings)
    except TypeError as error:
        raise StudyError(f"Fix silomark_{app} in config.yml: {error}.") from None
    return job(**settings)


def _settings(app: str, source: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(read_bounded(source / "config.yml", _MAX_CONFIG_BYTES, "a config"))
        return dict(config[f"silomark_{app}"] or {})
    except yaml.MarkedYAMLError as error:
        place = f" near line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StudyError(f"config.yml is not YAML{place}. Indent with spaces only.") from None
    except (yaml.YAMLError, LookupError, TypeError, ValueError, RecursionError):
        raise StudyError(f"config.yml must be YAML with a section silomark_{app}.") from None


def run(app: str, source: Path, out: Path, relay: Relay) -> None:
    try:
        from silomark.featurecloud.training import train

        job = train if app == "train" else partial(_local, app)
        _called(partial(job, relay, source, out), app, _settings(app, source))
        relay.progress, relay.outcome = 1.0, "finished"
    except Exception as error:
        write_atomic(out / "error.log", without_values(error).encode())
        relay.message, relay.outcome = "Failed: see error.log at that site", "error"
