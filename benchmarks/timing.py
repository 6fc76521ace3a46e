"""Wall time of what users call: as a fresh command, and from Python with its imports done."""

import argparse
import io
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr
from pathlib import Path

import numpy as np
import pandas as pd
from studies import scratch

import silomark
from silomark.models.weights import write_model

# Rows over four sites, and the weights of a finished model.
SIZES = {"small": (1_200, 10**5), "large": (12_000, 10**7), "tenfold": (120_000, 10**8)}
COPY, KEY = "run/sites/a/model.safetensors", "run/coordinator/owner.key"
FILE, MARKED = "finished.safetensors", "marked.safetensors"
JOBS = {
    "init": ("init", "sites", {"label": "ill", "out": "study.toml"}),
    "dry run": ("dry_run", "study.toml", {}),
    "train": ("train", "study.toml", {"out": "run"}),
    "stats": ("stats", "study.toml", {"report": "stats.html"}),
    "predict": ("predict", COPY, "sites/a.csv", {}),
    "evaluate": ("evaluate", COPY, "new.csv", {"by": "c0"}),
    "trace a copy": ("trace", COPY, {"key": KEY}),
    "mark a file": ("mark", FILE, {"key": "own.key", "out": MARKED, "recipient": "A"}),
    "verify a file": ("verify", MARKED, {"key": "own.key"}),
    "trace a file": ("trace", MARKED, {"key": "own.key"}),
    "scan": ("scan", FILE, {}),
    "sanitize a file": ("sanitize", FILE, {"out": "clean.safetensors"}),
    "privatize": ("privatize", FILE, {"out": "noisy.safetensors", "epsilon": 1, "clip": 1}),
    "sanitize with data": ("sanitize", COPY, {"out": "distilled", "data": "new.csv", "key": KEY}),
    "mark by adi": (
        *("mark", COPY),
        {"key": "adi.key", "out": "taught", "scheme": "adi", "study": "study.toml"},
    ),
    "verify by queries": ("verify", "taught", {"key": "adi.key"}),
    "queries": ("export_queries", "adi.key", {"out": "queries.csv"}),
    "audit": ("audit", COPY, {"members": "sites/a.csv", "non_members": "new.csv", "out": "audit"}),
    "stress": ("stress", COPY, {"key": KEY, "study": "study.toml", "out": "stress"}),
    "drill": ("drill", "study.toml", {"out": "drill"}),
    "compare": ("compare", "study.toml", {"out": "compare"}),
    "budget": ("budget", {"sample_rate": 0.01, "steps": 1000, "epsilon": 3}),
    "ledger": ("ledger", "sites/a.csv", {}),
    "check-code": ("check_code", str(Path(silomark.__file__).parent), {}),
    "key inspect": ("inspect_key", KEY, {}),
}
COMMANDS = {
    "dry_run": "train --dry-run",
    "export_queries": "queries",
    "check_code": "check-code",
    "inspect_key": "key inspect",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
parser.add_argument("--skip", nargs="+", choices=JOBS, default=[])
options = parser.parse_args()


def write_inputs(rows, weights):
    random = np.random.default_rng(7)
    Path("sites").mkdir()
    for path in ("sites/a.csv", "sites/b.csv", "sites/c.csv", "sites/d.csv", "new.csv"):
        numbers = random.gamma(4, 10, (rows // 4, 17)).round(1)
        frame = pd.DataFrame(numbers).add_prefix("m").mask(random.random(numbers.shape) < 0.02)
        for number in range(2):
            frame[f"c{number}"] = random.choice(["low", "middle", "high"], len(frame))
        risk = numbers[:, :4] @ [1, 1, -1, -1] + random.normal(0, 15, len(frame))
        frame.assign(ill=np.where(risk > 0, "yes", "no")).to_csv(path, index=False)
    shape = 2 * [round((weights / 10) ** 0.5)]
    layers = {f"layer{n}.weight": random.standard_normal(shape, np.float32) / 50 for n in range(10)}
    write_model(Path(FILE), layers, {})


def as_command(name, *arguments, **named):
    words = [*COMMANDS.get(name, name).split(), *arguments]
    words += [f"--{option.replace('_', '-')}={value}" for option, value in named.items()]
    done = subprocess.run([sys.executable, "-m", "silomark", *words], capture_output=True)
    assert done.returncode < 2, done.stderr


def as_function(name, *arguments, **named):
    with redirect_stderr(io.StringIO()):
        getattr(silomark, name)(*arguments, **named)


def seconds(call, *arguments, **named):
    began = time.perf_counter()
    call(*arguments, **named)
    return time.perf_counter() - began


def timed(call, size, skip=()):
    with scratch() as folder, chdir(folder):
        write_inputs(*SIZES[size])
        for title, (name, *arguments, named) in JOBS.items():
            if title not in (*options.skip, *skip):
                arguments = [arguments] if name == "init" and call is as_function else arguments
                yield title, seconds(call, name, *arguments, **named)


print(f"--help {min(seconds(as_command, '--help') for _ in range(3)):.2f}")
list(timed(as_function, "small", skip=("stress", "drill", "compare")))
for size in options.sizes:
    for call in (as_command, as_function):
        for title, took in timed(call, size):
            print(f"{size} {call.__name__} {title}: {took:.2f}", flush=True)
