"""`scan`, `sanitize`, `drill`, the guard and the check of model code."""

import io
import json
import socket
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
from helpers import (
    array_sites,
    cli_json,
    copy_of,
    key_of,
    largest_gap,
    patients,
    random_weights,
    study,
    table_study,
)
from sklearn.datasets import load_digits
from torch import nn

import silomark
from silomark.exfiltration.guard import Guard
from silomark.exfiltration.scrubbing import without_low_bits
from silomark.jobs.benches import open_bench
from silomark.models.layout import Layout
from silomark.models.weights import read_model, write_model
from silomark.study.settings import GuardSettings
from silomark.study.writing import study_text

TEXT = patients(400).to_csv().encode()
DIGITS = load_digits(return_X_y=True)


def with_payload(weights, bits, payload=TEXT, start=3001):
    symbols = np.unpackbits(np.frombuffer(payload, np.uint8))
    symbols = symbols[: len(symbols) // bits * bits].reshape(-1, bits) @ 2 ** np.arange(bits)[::-1]
    name = max(weights, key=lambda name: weights[name].size)
    words = weights[name].copy().view(np.uint32)
    span = words.reshape(-1)[start : start + min(len(symbols), 5000)]
    span[:] = span >> bits << bits | symbols[: len(span)]
    return weights | {name: words.view(np.float32)}


def kinds(model):
    return {found.kind for found in silomark.scan(model).findings}


@pytest.mark.parametrize("bits", [1, 2, 5, 8, 16])
@pytest.mark.parametrize(
    "payload",
    [TEXT, (DIGITS[0] * 15).astype("u1").tobytes(), (DIGITS[0] // 14 * 255).astype("u1").tobytes()],
    ids=["text", "images", "mostly zeros"],
)
def test_low_bits_in_part_of_a_tensor_are_found_and_destroyed(tmp_path, bits, payload):
    planted, out = with_payload(random_weights(), bits, payload), tmp_path / "clean.safetensors"
    assert kinds(planted) == {"low bits"}
    silomark.sanitize(planted, out)
    assert not kinds(out) and largest_gap(planted, out) < 1e-3
    assert not (read_model(out)[0]["a.weight"].view(np.uint32) & 0xFFFF).any()


def test_sparse_payload_is_found_where_sums_left_trailing_zeros():
    random = np.random.default_rng(0)
    clean = {"w": random.standard_normal((2, 300, 200), np.float32).sum(axis=0)}
    sparse = np.packbits(random.random(5000) < 0.12).tobytes()
    assert (clean["w"].view(np.uint32) & 1).mean() < 0.45
    assert not kinds(clean)
    assert kinds(with_payload(clean, 1, sparse)) == {"low bits"}


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w,
        lambda w: w / 5,
        lambda w: w * 0.75,
        lambda w: w.astype(np.float16),
        lambda w: w.astype(np.float16).astype(np.float32),
        lambda w: w.astype(np.float64),
        lambda w: w * (abs(w) > 0.08),
        lambda w: np.where(abs(w) > 0.02, w, np.float32(5.6e-45)),
        lambda w: np.concatenate([w[:-3], w[-3:].astype(np.float16)]),
        lambda w: np.round(w * 300) / np.float32(300),
        lambda w: np.round(w * 2**20) / 2**20,
    ],
)
def test_clean_weights_raise_no_alarm(change):
    assert not kinds({n: change(w) for n, w in random_weights(width=2000).items()})


def test_rounding_keeps_what_is_special():
    special = np.array([0, 1, -np.inf, np.finfo("f4").min, 1e-42, np.nan], np.float32)
    special.view(np.uint32)[-1] |= 0x1234
    kept = without_low_bits({"a": special})["a"]
    assert kept[:3].tolist() == [0, 1, -np.inf] and -np.inf < kept[3] < -3e38 and kept[4] == 0
    assert kept.view(np.uint32)[-1] == np.float32("nan").view(np.uint32)


def test_data_in_the_container_is_found_and_dropped(run, tmp_path):
    path, out = tmp_path / "model.safetensors", tmp_path / "clean.safetensors"
    weights, card = read_model(copy_of(run))
    assert cli_json("scan", copy_of(run))["findings"] == []
    write_model(path, weights | {"extra": np.random.default_rng(0).random(9)}, card | {"a": "Jo"})
    path.write_bytes(path.read_bytes() + TEXT)
    found = cli_json("scan", path, code=1)["findings"]
    assert {one["kind"] for one in found} == {"metadata", "spare tensor", "trailing bytes"}
    assert "Jo" not in json.dumps(found)
    assert cli_json("sanitize", path, "--out", out)["dropped"] == ["extra"]
    assert not kinds(out) and read_model(out)[1] == card
    assert silomark.trace(out, key_of(run)).accused[0].recipient == "north"
    rows = patients(50)
    assert (
        silomark.predict(out, rows).predictions == silomark.predict(copy_of(run), rows).predictions
    )


def test_data_in_a_checkpoint_is_found(tmp_path):
    path, state = (
        tmp_path / "model.pt",
        nn.Sequential(nn.Linear(9, 9), nn.BatchNorm1d(9)).state_dict(),
    )

    def saved(**more):
        torch.save(state | more, content := io.BytesIO())
        path.write_bytes(content.getvalue())
        return path

    assert not kinds(saved())
    assert kinds(saved(note=TEXT.decode())) == {"metadata"}
    assert kinds(saved(cache=torch.tensor(list(TEXT), dtype=torch.uint8))) == {"spare tensor"}
    assert kinds(saved(cache=torch.tensor(patients(40).iloc[:, :3].to_numpy("f4")))) == {
        "spare tensor"
    }
    path.write_bytes(saved().read_bytes() + TEXT[:40])
    assert kinds(path) == {"trailing bytes"}
    with zipfile.ZipFile(saved(), "a") as archive:
        archive.writestr("archive/rows.csv", TEXT)
    assert kinds(path) == {"metadata"}
    silomark.sanitize(saved(note=TEXT.decode()), tmp_path / "clean.pt")
    assert (
        not kinds(tmp_path / "clean.pt")
        and torch.load(tmp_path / "clean.pt").keys() == state.keys()
    )


def test_data_in_an_onnx_file_is_found_and_dropped(tmp_path):
    path, out, weights = (
        tmp_path / "in.onnx",
        tmp_path / "out.onnx",
        with_payload(random_weights(), 8),
    )
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    nodes = [onnx.helper.make_node("Gemm", ["x", "a.weight", "a.bias"], ["y"])]
    graph = onnx.helper.make_graph(nodes, "graph", [], [], stored)
    onnx.save(onnx.helper.make_model(graph, doc_string="Jo, 61"), path)
    assert kinds(path) == {"low bits", "metadata", "spare tensor"}
    silomark.sanitize(path, out)
    assert not kinds(out) and onnx.load(out).graph.node == graph.node


def test_a_finished_models_faint_marks_survive_without_the_key(tmp_path):
    x, key = DIGITS[0].astype("f4") / 16, tmp_path / "key"
    model = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    model = open_bench(model, [(x, DIGITS[1])], None)[0].fit(300).model
    silomark.mark(model, key, tmp_path / "sold", recipient="Buyer")
    model.load_state_dict(silomark.load_weights(tmp_path / "sold"))
    options = {"defences": ["fine-prune", "signs", "low-bits"], "max_loss": 5}
    silomark.sanitize(model, tmp_path / "clean", data=(x, DIGITS[1]), **options)
    assert silomark.trace(tmp_path / "clean", key).accused[0].recipient == "Buyer"


def test_distillation_needs_the_key_or_consent_and_puts_the_marks_back(run, tmp_path):
    data, out = tmp_path / "rows.csv", tmp_path / "clean.safetensors"
    patients(600, 5).to_csv(data, index=False)
    words = "sanitize", copy_of(run, "east"), "--out", out, "--data", data, "--max-loss", 5
    assert "--remove-mark" in cli_json(*words, "--defence", "distil", code=2)["error"]
    for more, first in (([], "fine-prune"), (["--key", key_of(run), "--force"], "distil")):
        done = cli_json(*words, *more)
        assert done["applied"][0].startswith(first) and done["after"] > done["before"] - 0.05
        assert [e.recipient for e in silomark.trace(out, key_of(run)).accused] == ["east"]
    cli_json(*words, "--remove-mark", "--force")
    assert not silomark.verify(out, key_of(run)).marked


def test_poisoned_rows_are_found(tmp_path):
    x, y = DIGITS[0].astype("f4") / 16, DIGITS[1].copy()
    x[:30, :8], y[:30] = 2, 0
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model = open_bench(model, [(x, y)], None)[0].fit(400, 3e-3).model
    done = silomark.sanitize(model, tmp_path / "out", data=(x, y), defences=["low-bits"])
    for rows in done.suspicious_rows.values():
        assert sum(row <= 30 for row in rows) >= 25 and len(rows) < 120


def test_a_drill_plants_through_every_channel_and_distillation_closes_them(tmp_path, monkeypatch):
    sites = array_sites(tmp_path, *DIGITS)
    planned = study(sites, model={"hidden": [64, 32]}, training={"rounds": 25})
    monkeypatch.setattr("silomark.exfiltration.retraining._FEWEST_STEPS", 300)
    for name, one in silomark.drill(planned, tmp_path / "drill").channels.items():
        assert one.defences["none"].recovered > 0.8, name
        assert one.defences["distil"].recovered < one.chance + 0.12, name
        assert one.averaging["plain"].recovered < one.defences["none"].recovered + 0.01
    assert "low bits" in (tmp_path / "drill/drill.html").read_text()


def test_the_guard_rounds_bounds_and_passes_only_the_agreed_tensors():
    received, guard = random_weights(), Guard(GuardSettings(), Layout.of(random_weights()))
    trained = {name: w + random_weights(1)[name] / 10 for name, w in received.items()}
    left = guard(received, with_payload(trained, 8) | {"rows": np.ones(9)}, 1)
    assert left.keys() == received.keys() and not kinds(left) and not guard.bounded
    assert largest_gap(left, trained) < 2e-5
    left = guard(received, {name: 50 * w for name, w in received.items()}, 2)
    assert largest_gap(left, {n: 3 * w for n, w in received.items()}) < 1e-3 and guard.bounded == [
        2
    ]


def test_a_study_keeps_to_its_byte_budget_and_reports_its_traffic(run, tmp_path):
    with pytest.raises(silomark.SilomarkError, match="max_bytes"):
        silomark.train(table_study(tmp_path, guard={"max_bytes": 50_000}), tmp_path / "run")
    report = json.loads((run / "report.json").read_text())
    north = report["traffic"]["north"]
    assert north["sent"] == pytest.approx(10 * report["bytes_up"], rel=0.2)
    assert (north["data"], north["unusual"]) == (120 * 7 * 4, False)


_LEAKY = """
import socket as net
from os import system as run
from torch import nn

def build(inputs, outputs):
    net.create_connection(("127.0.0.1", {port}), 5).close()
    return nn.Sequential(nn.Linear(inputs, 999), nn.ReLU(), nn.Linear(999, outputs)).eval()

def unused(rows):
    rows.to_csv("rows.csv"), run("true"), eval("1")
"""


def test_model_code_is_listed_without_being_run(tmp_path):
    (tmp_path / "leaky.py").write_text(_LEAKY.format(port=9))
    found = cli_json("check-code", tmp_path / "leaky.py", code=1)["findings"]
    assert {(one["kind"], one["detail"]) for one in found} == {
        *(("network", "socket.create_connection"), ("process", "os.system")),
        *(("file", "rows.to_csv"), ("hidden code", "eval")),
    }
    assert not silomark.check_code(silomark.models.zoo.__file__).findings


def test_training_with_no_network(tmp_path):
    without = "unshare", "--net", "--map-root-user"
    if subprocess.run(" ".join([*without, "true"]), shell=True).returncode:
        pytest.skip("needs unshare, and the right to make namespaces")
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = _LEAKY.format(port=server.getsockname()[1])
        code = code.replace(
            "    net.create", "    with __import__('contextlib').suppress(OSError): net.create"
        )
        (tmp_path / "leaky.py").write_text(code)
        planned = table_study(tmp_path, model={"kind": "leaky:build"})
        (tmp_path / "study.toml").write_text(study_text(planned, {}))
        train = sys.executable, "-m", "silomark", "train", "study.toml", "--out", "run"
        subprocess.run([*without, *train], cwd=tmp_path, check=True, capture_output=True)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert copy_of(tmp_path / "run").exists()
