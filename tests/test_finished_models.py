import subprocess
import sys

import pytest
import safetensors.torch
import torch
from helpers import cli, cli_json, copy_of, largest_gap, random_weights
from torch import nn

import silomark
from silomark.errors import ModelError, OwnerKeyError
from silomark.models.weights import read_model, write_model


@pytest.fixture
def model(tmp_path):
    write_model(tmp_path / "model.safetensors", random_weights(width=512), {"note": "kept"})
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("scheme", ["additive", "projection"])
def test_mark_then_verify(model, tmp_path, scheme):
    key, out = tmp_path / "owner.key", tmp_path / "marked.safetensors"
    made = cli_json("mark", model, "--key", key, "--out", out, "--owner", "Us", "--scheme", scheme)
    assert made["key_created"]
    assert 0 < made["change"] < 0.2
    found = cli_json("verify", out, "--key", key)
    assert (found["marked"], found["wdr"], found["bits"], found["owner"]) == (True, 1, 256, "Us")
    assert 0 < found["p_value"] < 2**-128
    assert not cli_json("verify", model, "--key", key, code=1)["marked"]
    assert read_model(out)[1] == {"note": "kept"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_types_ties_and_masks_are_kept(tmp_path, dtype):
    table = torch.randn(900, 700).to(dtype)
    mask = torch.ones(40, 40).tril()
    state = {"z.embedding": table, "head": table, "mask": mask, "steps": torch.tensor(7)}
    assert silomark.mark(state, tmp_path / "k", tmp_path / "m").verdict.wdr == 1
    marked = safetensors.torch.load_file(tmp_path / "m")
    assert marked["head"].dtype == dtype
    assert torch.equal(marked["head"], marked["z.embedding"])
    assert not torch.equal(marked["head"], table)
    assert torch.equal(marked["mask"], mask)
    assert marked["steps"] == 7


def test_marking_a_trained_model_keeps_its_accuracy_and_its_preprocessing(run, tmp_path):
    silomark.mark(copy_of(run), tmp_path / "k", tmp_path / "m")
    data = run.parent / "north.csv"
    before, after = (silomark.evaluate(m, data).accuracy for m in (copy_of(run), tmp_path / "m"))
    assert after > before - 0.04


def test_smallest_model_still_verifies(tmp_path):
    assert silomark.mark({"w": torch.randn(10, 100)}, tmp_path / "k", tmp_path / "m").verdict.marked


def test_key_belongs_to_one_model(model, tmp_path):
    key = tmp_path / "k"
    silomark.mark(model, key, tmp_path / "first", owner="Us")
    assert not silomark.mark(model, key, tmp_path / "second").key_created
    with pytest.raises(OwnerKeyError, match="another model"):
        silomark.mark(random_weights(1, 512), key, tmp_path / "third")
    with pytest.raises(OwnerKeyError, match="owner is 'Us'"):
        silomark.mark(model, key, tmp_path / "third", owner="Them")


def test_refused_command_leaves_nothing(model, tmp_path):
    before = model.read_bytes()
    for more in (["--out", model], ["--out", tmp_path / "m", "--scheme", "adi"]):
        assert cli("mark", model, "--key", tmp_path / "k", *more).exit_code == 2
    assert list(tmp_path.iterdir()) == [model]
    assert model.read_bytes() == before


def test_pickles_and_strangers_exit_2(model, tmp_path):
    silomark.mark(model, tmp_path / "k", tmp_path / "m")
    torch.save(nn.Linear(3, 3), tmp_path / "pickled.pt")
    write_model(tmp_path / "stranger", {"other": random_weights()["a.weight"]}, {})
    for name, cause in {
        "pickled.pt": "never run",
        "stranger": "Cannot tell",
        "no": "read",
    }.items():
        assert (
            cause in cli_json("verify", tmp_path / name, "--key", tmp_path / "k", code=2)["error"]
        )


def test_help_mark_and_verify_import_no_torch(model, tmp_path):
    key, out = tmp_path / "k", tmp_path / "m"
    for words in (
        ["--help"],
        ["mark", model, "--key", key, "--out", out],
        ["verify", out, "--key", key],
    ):
        command = [sys.executable, "-X", "importtime", "-m", "silomark", *words]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert "typer" in imports
        assert "torch" not in imports
        assert "pandas" not in imports
        assert "ml_dtypes" not in imports


def test_a_fresh_process_reads_bfloat16(tmp_path):
    key, out = tmp_path / "k", tmp_path / "m"
    silomark.mark({"w": torch.randn(300, 200).bfloat16()}, key, out)
    assert subprocess.call([sys.executable, "-m", "silomark", "verify", out, "--key", key]) == 0


@pytest.mark.parametrize("scheme", ["additive", "projection"])
def test_one_model_is_marked_under_encryption(site_key, scheme):
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 3000))
    tensor = "0.weight" if scheme == "projection" else None
    key = silomark.create_key(model, owner="Test", scheme=scheme, tensor=tensor)
    encrypted = silomark.encrypt(model, site_key, projection=tensor)
    untouched = silomark.decrypt(encrypted, site_key)
    assert largest_gap(read_model(untouched)[0], model) < 1e-5
    assert not silomark.verify(untouched, key).marked
    model.load_state_dict(silomark.decrypt(silomark.mark_encrypted(encrypted, key), site_key))
    assert silomark.verify(model, key).wdr > 0.98


def test_projection_needs_its_tensor_encrypted_for_it(site_key):
    weights = random_weights()
    key = silomark.create_key(weights, owner="Test", scheme="projection", tensor="a.weight")
    with pytest.raises(ModelError, match=r"projection='a\.weight'"):
        silomark.mark_encrypted(silomark.encrypt(weights, site_key), key)
