import argparse
import json
import os
import pickle

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from helpers import cli_json, copy_of, key_of
from onnx import helper, numpy_helper
from torch import nn
from torch.nn.utils import prune

import silomark
from silomark.errors import ModelError
from silomark.models.weights import read_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def network():
    layers = [nn.Linear(40, 160), nn.ReLU(), nn.Linear(160, 160), nn.ReLU(), nn.Linear(160, 160)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(160, 10))


@pytest.fixture
def marked(tmp_path):
    model = network()
    silomark.mark(model, tmp_path / "key", tmp_path / "marked", recipient="Buyer")
    model.load_state_dict(silomark.load_weights(tmp_path / "marked"))
    return model


def checkpoint(model, path):
    optimiser = torch.optim.Adam(model.parameters(), lr=0)
    model(torch.ones(1, 40)).sum().backward()
    optimiser.step()
    state = {
        f"module._orig_mod.model.{name}": tensor for name, tensor in model.state_dict().items()
    }
    extras = {"best": np.float64(0.9), "curve": np.ones(3), "args": argparse.Namespace(rate=1)}
    torch.save({"optimizer": optimiser.state_dict(), "state_dict": state, **extras}, path)


def old_checkpoint(model, path):
    torch.save({"model": model.bfloat16().state_dict()}, path, _use_new_zipfile_serialization=False)


def pruned(model, path):
    for layer in model[::2]:
        prune.l1_unstructured(layer, "weight", 0.5)
        layer.weight_orig.data[layer.weight_mask == 0] = 1e3
    torch.save(model.state_dict(), path)


def int8(model, path):
    torch.save(torch.ao.quantization.quantize_dynamic(model, {nn.Linear}).state_dict(), path)


def npz(model, path):
    with path.open("wb") as file:
        np.savez(file, **read_model(model)[0])


def sharded(model, path):
    path.mkdir()
    state = model.half().state_dict()
    homes = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(sorted(state))}
    for file in set(homes.values()):
        safetensors.torch.save_file(
            {n: t for n, t in state.items() if homes[n] == file}, path / file
        )
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (path / "config.json").write_text("{}")
    safetensors.torch.save_file(network().state_dict(), path / "model.safetensors")  # A stray.


def as_onnx(model, path):
    """Transposed and numbered against their order, as an exporter may leave them."""
    weights = [
        numpy_helper.from_array(layer.weight.detach().numpy().T, f"onnx::MatMul_{99 - number}")
        for number, layer in enumerate(model[::2])
    ]
    nodes = [
        helper.make_node("MatMul", [f"x{n}", w.name], [f"x{n + 1}"]) for n, w in enumerate(weights)
    ]
    ends = [
        [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, None])] for x in ("x0", "x4")
    ]
    graph = helper.make_graph(nodes, "net", *ends, weights)
    path.write_bytes(helper.make_model(graph, producer_name="kept").SerializeToString())


@pytest.mark.parametrize("save", [checkpoint, old_checkpoint, pruned, int8, npz, sharded, as_onnx])
def test_leak_is_verified_and_traced_in_any_form(marked, tmp_path, save):
    save(marked, tmp_path / "leak")
    found = cli_json("verify", tmp_path / "leak", "--key", tmp_path / "key")
    assert (found["marked"], found["skipped"]) == (True, [])
    accused = cli_json("trace", tmp_path / "leak", "--key", tmp_path / "key")["accused"]
    assert [evidence["recipient"] for evidence in accused] == ["Buyer"]


@pytest.mark.parametrize("save", [checkpoint, old_checkpoint, npz, sharded, as_onnx])
def test_mark_writes_the_form_it_read(tmp_path, save):
    original, out, key = tmp_path / "original", tmp_path / "out", tmp_path / "key"
    save(network(), original)
    silomark.mark(original, key, out)
    assert silomark.verify(out, key, reference=original).marked
    assert not silomark.verify(original, key).marked
    before, after = silomark.load_weights(original), silomark.load_weights(out)
    assert [(n, t.dtype) for n, t in before.items()] == [(n, t.dtype) for n, t in after.items()]
    if save is checkpoint:
        written = torch.load(out, weights_only=False)
        assert (written["best"], written["args"].rate) == (0.9, 1)
        assert len(written["optimizer"]["state"]) == 8
    if save is sharded:
        kept = {path.name for path in original.iterdir()} - {"model.safetensors"}
        assert {path.name for path in out.iterdir()} == kept
    if save is as_onnx:
        onnx.checker.check_model(written := onnx.load(out, format="protobuf"))
        assert written.producer_name == "kept"


def test_ties_survive_marking_and_a_tied_tensor_may_be_left_out(tmp_path):
    table = torch.randn(300, 100)
    torch.save({"embedding.weight": table, "head.weight": table}, tmp_path / "tied.pt")
    silomark.mark(tmp_path / "tied.pt", tmp_path / "key", tmp_path / "out.pt")
    state = torch.load(tmp_path / "out.pt")
    assert state["embedding.weight"].data_ptr() == state["head.weight"].data_ptr()
    for name, tensor in state.items():
        assert silomark.verify({name: tensor}, tmp_path / "key").marked


def test_batchnorm_of_either_sign_may_be_folded_in(marked, tmp_path):
    before = silomark.verify(marked, tmp_path / "key").score
    folded = {
        f"t{n}": layer.weight * torch.randn(len(layer.weight), 1)
        for n, layer in enumerate(marked[::2])
    }
    assert silomark.verify(folded, tmp_path / "key").score > 0.9 * before


def test_dead_neurons_and_small_tensors_are_spared(tmp_path):
    weights = {"small": torch.randn(20, 20), "a": torch.randn(300, 300), "b": torch.randn(300, 300)}
    weights["a"][:10] = 0
    silomark.mark(weights, tmp_path / "key", tmp_path / "out", recipient="Buyer")
    moved = {n: t - weights[n] for n, t in silomark.load_weights(tmp_path / "out").items()}
    assert moved["a"][:10].std() < moved["a"][10:].std() / 1000
    assert moved["small"].std() < moved["b"].std() / 100


def test_pruned_model_is_not_marked_in_vain(tmp_path):
    pruned(network(), tmp_path / "pruned.pt")
    with pytest.raises(ModelError, match="before that"):
        silomark.mark(tmp_path / "pruned.pt", tmp_path / "key", tmp_path / "out.pt")


def test_replaced_last_layer_is_skipped_and_reported(marked, tmp_path):
    marked[6] = nn.Linear(160, 3)
    verdict = silomark.verify(marked, tmp_path / "key")
    assert (verdict.marked, verdict.skipped) == (True, ("6.weight",))


def test_renamed_copy_of_a_trained_model_is_recognised(run):
    weights = {f"t{9 - n}": array for n, array in enumerate(read_model(copy_of(run))[0].values())}
    assert silomark.verify(weights, key_of(run)).marked


def test_strangers_are_never_cleared_unless_they_were_recognised(marked, tmp_path):
    assert not silomark.verify(network(), tmp_path / "key").marked
    as_onnx(network(), tmp_path / "same shapes")
    torch.save(nn.Linear(9, 9).state_dict(), tmp_path / "other shapes")
    for name in ("same shapes", "other shapes"):
        for command in ("verify", "trace"):
            refused = cli_json(command, tmp_path / name, "--key", tmp_path / "key", code=2)
            assert "Cannot tell" in refused["error"]


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_in_a_file_is_run(marked, tmp_path):
    payload = MakesAFolder(tmp_path / "ran")
    torch.save({"weights": payload}, tmp_path / "a.pt")
    (tmp_path / "b.safetensors").write_bytes(pickle.dumps(payload))
    np.savez(tmp_path / "c.npz", w=np.array([payload]))
    torch.save({"scalar": np.array([payload])}, tmp_path / "d.pt")
    for name in ("a.pt", "b.safetensors", "c.npz", "d.pt"):
        with pytest.raises(ModelError, match="never"):
            silomark.verify(tmp_path / name, tmp_path / "key")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [checkpoint, npz, as_onnx])
def test_file_cut_short_is_a_clear_error(marked, tmp_path, save):
    save(marked, tmp_path / "leak")
    (tmp_path / "leak").write_bytes((tmp_path / "leak").read_bytes()[:5000])
    with pytest.raises(ModelError, match="leak"):
        silomark.verify(tmp_path / "leak", tmp_path / "key")


def test_index_cannot_lead_out_of_its_folder(marked, tmp_path):
    sharded(marked, tmp_path / "leak")
    index = json.dumps({"weight_map": {"0.weight": "../marked"}})
    (tmp_path / "leak/model.safetensors.index.json").write_text(index)
    with pytest.raises(ModelError, match="its own folder"):
        silomark.verify(tmp_path / "leak", tmp_path / "key")


def test_doctored_reference_is_refused(marked, tmp_path):
    with pytest.raises(ModelError, match="not the model that this key was made for"):
        silomark.verify(network(), tmp_path / "key", reference=network())
