import random

import pytest
import torch
from helpers import cli_json, copy_of, key_of, patients, table_study
from hypothesis import settings

import silomark
from silomark.study.writing import study_text

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The longest file starts first, so that it does not run alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_deployment.py")


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    """Seed owner keys and torch. Encryption and its noise stay as random as they really are."""
    generator = random.Random(0)
    monkeypatch.setattr("silomark.watermark.keygen.fresh_seed", lambda: generator.randbytes(32))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def site_key():
    return silomark.SiteKey.generate()


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished default run, whose owner's name needs escaping."""
    folder = tmp_path_factory.mktemp("study")
    training = {"rounds": 10, "compare_alone": True}
    study = table_study(folder, owner="<script>St. Mary's</script>", training=training)
    (folder / "study.toml").write_text(study_text(study, {}))
    silomark.train(folder / "study.toml", folder / "run")
    return folder / "run"


@pytest.fixture(scope="session")
def stressed(run):
    out, study = run.parent / "stress", run.parent / "study.toml"
    cli_json("stress", copy_of(run, "east"), "--key", key_of(run), "--study", study, "--out", out)
    return out


@pytest.fixture(scope="session")
def audit_of_run(run):
    out, others = run.parent / "audit", run.parent / "new.csv"
    patients(200, 9).to_csv(others, index=False)
    rows = "--members", run.parent / "north.csv", "--non-members", others
    cli_json("audit", copy_of(run), *rows, "--shadows", 4, "--out", out)
    return out


@pytest.fixture(scope="session")
def compared(run):
    out = run.parent / "compared"
    cli_json("compare", run.parent / "study.toml", "--scheme", "additive,adi,li", "--out", out)
    return out
