import json

import numpy as np
import pytest
import torch
from helpers import SITES, array_sites, cli, copy_of, largest_gap, patients, study, table_study
from torch import nn
from torch.utils.data import TensorDataset

import silomark
from silomark.errors import DataError, ModelError, StudyError
from silomark.jobs.preparing import prepare_study
from silomark.models.weights import read_model, write_model
from silomark.models.zoo import ResNet18, built_in
from silomark.study.writing import study_text

BUILDER = """
from torch import nn

def build(inputs):
    return nn.Sequential(nn.Linear(inputs, 800), nn.Dropout(0.1), nn.ReLU(), nn.Linear(800, 1))
"""
QUICK = {"training": {"rounds": 4, "compare_alone": False}}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 64), nn.Linear(64, 20)
        self.head.weight = self.embedding.weight
        self.middle = nn.Linear(64, 64)
        self.register_buffer("mask", torch.full((2, 2), -torch.inf))

    def forward(self, tokens):
        return self.head(self.middle(self.embedding(tokens).mean(1)))


def tokens():
    y = torch.arange(200) % 20
    return {site: TensorDataset(y[:, None].repeat(1, 3), y) for site in SITES}


def test_resnet18_has_torchvisions_names_and_size():
    model = ResNet18(3, 1000)
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_689_512
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert len(shapes) == 122
    assert shapes["conv1.weight"] == (64, 3, 7, 7)
    assert shapes["layer2.0.downsample.0.weight"] == (128, 64, 1, 1)
    assert shapes["layer4.1.bn2.running_var"] == (512,)
    assert shapes["fc.weight"] == (1000, 512)


def test_builder_beside_the_study_and_never_from_a_model_file_unasked(tmp_path):
    (tmp_path / "ward_models.py").write_text(BUILDER)
    (tmp_path / "s.toml").write_text(
        study_text(table_study(tmp_path, model={"kind": "ward_models:build"}), {})
    )
    assert silomark.train(tmp_path / "s.toml", tmp_path / "run").verdict.marked
    words = "evaluate", copy_of(tmp_path / "run"), tmp_path / "north.csv"
    assert "--builder ward_models:build" in cli(*words).stderr
    assert (
        json.loads(cli(*words, "--builder", "ward_models:build", "--json").stdout)["accuracy"]
        > 0.75
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_module_comes_back_tied_and_in_its_type(tmp_path, dtype):
    torch.manual_seed(0)
    model = Tied().to(dtype)
    before = model.head.weight.clone()
    report = silomark.train_module(model, tokens(), tmp_path, owner="Test", settings=QUICK)
    assert torch.equal(model.head.weight, before)
    assert report.verdict.marked
    assert report.accuracy > 0.9
    state = silomark.load_weights(copy_of(tmp_path))
    assert torch.equal(state["head.weight"], state["embedding.weight"])
    assert {tensor.dtype for tensor in state.values()} == {dtype}
    assert state["mask"].isinf().all()
    model.load_state_dict(state)


def test_module_resumes_from_the_stored_start(tmp_path):
    def stop(done, _):
        if done == 2:
            raise KeyboardInterrupt

    model, options = (
        Tied(),
        {"owner": "Test", "settings": QUICK | {"aggregation": {"mode": "plain"}}},
    )
    with pytest.raises(KeyboardInterrupt):
        silomark.train_module(model, tokens(), tmp_path / "a", on_round=stop, **options)
    silomark.train_module(Tied(), tokens(), tmp_path / "a", resume=True, **options)
    key = tmp_path / "a/coordinator/owner.key"
    silomark.train_module(model, tokens(), tmp_path / "b", key=key, **options)
    assert largest_gap(copy_of(tmp_path / "a"), copy_of(tmp_path / "b")) == 0


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (TensorDataset(torch.zeros(9, 3).long(), torch.full((9,), 20)), "from 0 to 19"),
        (TensorDataset(torch.zeros(9, 3).long()), "input tensor, one label"),
        ([], "non-empty"),
    ],
)
def test_bad_dataset_is_named(tmp_path, dataset, message):
    with pytest.raises(DataError, match=message):
        silomark.train_module(
            Tied(), tokens() | {"east": dataset}, tmp_path, owner="T", settings=QUICK
        )


def test_pretrained_resnet_with_a_new_head_and_frozen_layers(tmp_path):
    pretrained = read_model(ResNet18(3, 1000))[0]
    write_model(tmp_path / "w.safetensors", pretrained, {})
    x = np.random.default_rng(0).integers(256, size=(30, 16, 16, 3), dtype=np.uint8)
    frozen = ["conv1", "bn1", "layer[234].*"]
    model = {"kind": "resnet18", "weights": tmp_path / "w.safetensors", "frozen": frozen}
    settings = study(
        array_sites(tmp_path, x, np.arange(30) % 2), model=model, training={"rounds": 2}
    )
    report = silomark.train(settings, tmp_path / "run")
    assert report.verdict.marked
    assert report.notes == ["fc.weight and fc.bias start afresh."]
    assert report.bytes_up < 10 * 150_000 + 200_000
    found = read_model(copy_of(tmp_path / "run"))[0]
    assert found["layer1.0.bn1.num_batches_tracked"] == 4  # Two rounds of two steps.
    for name, array in pretrained.items():
        assert np.array_equal(found[name], array) != name.startswith(("layer1", "fc")), name


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        ({"frozen": ["hiden1"]}, StudyError, "Did you mean 'hidden1'"),
        ({"frozen": ["*"]}, StudyError, "nothing to train"),
        ({"kind": "cnn"}, StudyError, "needs images"),
        ({"kind": "absent:build"}, StudyError, "Cannot import"),
        ({"kind": "linear", "hidden": [3]}, StudyError, "'hidden' is for"),
        ({"weights": "w"}, ModelError, r"'hidden1.weight' has shape \(9, 6\)"),
    ],
)
def test_model_that_cannot_work_is_named(tmp_path, monkeypatch, model, error, message):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "w", read_model(built_in("mlp", (6,), 2, [9, 9]))[0], {})
    with pytest.raises(error, match=message):
        prepare_study(table_study(tmp_path, model=model))


def local_drift(tmp_path, **training):
    prepared = prepare_study(table_study(tmp_path, training={"local_epochs": 5, **training}))
    learner = prepared.learner("north")
    learner.adopt(learner.statistics())
    learner.train(1)
    return largest_gap(learner.weights(), prepared.start)


def test_fedprox_holds_a_site_near_the_shared_model(tmp_path):
    assert local_drift(tmp_path, proximal=5) < local_drift(tmp_path) / 3


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ("cosine", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)),
        ("exponential", lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)),
    ],
)
def test_schedules_are_torchs(schedule, scheduler):
    settings = study(
        dict.fromkeys(SITES, ""), training={"schedule": schedule, "rounds": 9}
    ).training
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.05)
    reference = scheduler(optimizer)
    for number in range(1, 10):
        assert settings.rate(number) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


@pytest.mark.parametrize("weights", ["balanced", {"ILL": 12}])
def test_class_weights_find_more_of_a_rare_class(tmp_path, weights):
    frames = [patients(400, seed) for seed in range(3)]
    frames = [frame[(frame.outcome == "well") | (frame.index % 12 == 0)] for frame in frames]
    ill, found = patients(600, 5).query("outcome == 'ill'"), []
    for number, choice in enumerate(("none", weights)):
        training = {"class_weights": choice, "optimizer": "adam", "rounds": 8}
        silomark.train(
            table_study(tmp_path, frames=frames, training=training), tmp_path / str(number)
        )
        found.append(silomark.evaluate(copy_of(tmp_path / str(number)), ill).accuracy)
    assert found[1] > found[0] + 0.15


def test_absent_device_is_refused(tmp_path):
    with pytest.raises(StudyError, match="no device"):
        prepare_study(table_study(tmp_path, training={"device": "cuda:99"}))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_trains_as_the_cpu_does(tmp_path):
    for device, key in (("cpu", None), ("cuda", tmp_path / "cpu/coordinator/owner.key")):
        silomark.train(
            table_study(tmp_path, training={"device": device}), tmp_path / device, key=key
        )
    assert largest_gap(copy_of(tmp_path / "cpu"), copy_of(tmp_path / "cuda")) < 1e-2
