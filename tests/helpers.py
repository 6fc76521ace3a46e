"""Small studies and models that the tests share."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
from typer.testing import CliRunner

import silomark
from silomark.cli import app
from silomark.models.weights import read_model
from silomark.study.settings import ProjectionSettings, WatermarkSettings
from silomark.watermark.keygen import likely_matrices, new_key

ROOT = Path(__file__).parent.parent
SITES = ("north", "east", "south")
HEART_SITES = ("cleveland", "hungarian", "switzerland", "va")
MODES = ("masked", "shares", "ckks", "plain")


def cli(*words):
    return CliRunner().invoke(app, [str(word) for word in words])


def cli_json(*words, code=0):
    result = cli(*words, "--json")
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


def patients(rows, seed=0):
    """A table whose label follows from age, pressure and smoking, with some noise."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.integers(30, 90, rows),
            "pressure": random.normal(130, 20, rows).round(1),
            "cost": random.uniform(500, 9000, rows).round(2),
            "smoker": random.choice(["never", "former", "current"], rows),
        }
    )
    risk = (frame.age - 60) / 17 + (frame.pressure - 130) / 20 + (frame.smoker == "current")
    frame["outcome"] = np.where(risk + random.normal(0, 0.5, rows) > 0.3, "ill", "well")
    return frame


def write_heart(folder):
    """Made-up rows in the form of the UCI heart files."""
    paths = {site: folder / f"processed.{site}.data" for site in HEART_SITES}
    for seed, path in enumerate(paths.values()):
        frame = patients(80, seed)
        others = {f"c{n}": frame.cost // (n + 90) for n in range(11)}
        rows = frame[["age"]].assign(sex=frame.age % 2, **others)
        rows["num"] = (frame.outcome == "ill") * (frame.index % 4 + 1)
        rows.to_csv(path, header=False, index=False)
    return paths


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def write_sites(folder, frames):
    paths = {site: folder / f"{site}.csv" for site in SITES}
    for path, frame in zip(paths.values(), frames, strict=True):
        frame.to_csv(path, index=False)
    return paths


def table_study(folder, rows=(150, 100, 60), frames=None, **sections):
    frames = frames or [patients(count, seed) for seed, count in enumerate(rows)]
    return study(write_sites(folder, frames), **merged({"data": {"label": "outcome"}}, sections))


def study(sites, **sections):
    quick = {"owner": "Test", "sites": sites, "training": {"rounds": 3, "compare_alone": False}}
    return silomark.parse_study(merged(quick, sections))


def merged(base, changes):
    nested = {k: base[k] | v for k, v in changes.items() if isinstance(base.get(k), dict)}
    return base | changes | nested


def array_sites(folder, x, y):
    paths = {site: folder / f"{site}.npz" for site in SITES}
    for number, path in enumerate(paths.values()):
        np.savez(path, x=x[number::3], y=y[number::3])
    return paths


def copy_of(run, site="north"):
    return run / "sites" / site / "model.safetensors"


def key_of(run):
    return run / "coordinator" / "owner.key"


def largest_gap(first, second):
    first, second = (w if isinstance(w, dict) else read_model(w)[0] for w in (first, second))
    assert first.keys() == second.keys()
    values = [np.concatenate([np.float64(w[n]).ravel() for n in first]) for w in (first, second)]
    differing = values[0] != values[1]
    return np.abs(values[0][differing] - values[1][differing]).max(initial=0)


def random_weights(seed=0, width=128):
    random = np.random.default_rng(seed)
    shapes = {"a.weight": (width, 99), "a.bias": (width,), "b.weight": (37, width)}
    return {n: random.normal(0, 0.05, shape).astype(np.float32) for n, shape in shapes.items()}


def projection_key(weights, bits=32):
    settings = WatermarkSettings(method="projection", projection=ProjectionSettings(bits=bits))
    return new_key(weights, likely_matrices(weights), settings, owner="Test")
