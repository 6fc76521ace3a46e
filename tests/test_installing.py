"""The demo runs from an installed package, far from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_wheel(source):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    author = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        call("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packaged", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.slow)])
def test_demo(tmp_path, packaged):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    call(sys.executable, "-m", "pip", "install", *offline, "--target", target, packaged(source))
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    where = call(sys.executable, "-c", "import silomark; print(silomark.__file__)", **there)
    assert where.startswith(str(target))
    report = json.loads(call(target / "bin/silomark", "demo", "--out", "run", "--json", **there))
    assert report["mode"] == "ckks"
    assert report["accuracy"] > 0.93
    assert report["wdr"] > 0.99
    assert report["verdict"]["marked"]
    assert [found["recipient"] for found in report["accused"]] == ["north"]
    assert not report["innocent"]["marked"]
