import numpy as np
import pytest
import torch
from helpers import array_sites, copy_of, key_of, study
from pydantic import SecretStr
from scipy import stats
from sklearn.datasets import load_digits

import silomark
from silomark.attacks.symmetries import disguise
from silomark.attacks.thief import Thief
from silomark.jobs.preparing import prepare_study
from silomark.models.weights import read_model, to_state_dict
from silomark.models.zoo import ResNet18
from silomark.watermark.suspect import Suspect
from silomark.watermark.verdict import judge

DIGITS = load_digits()


@pytest.fixture(scope="module", params=["mlp", "cnn"])
def trained(request, tmp_path_factory):
    """A run, its copy in disguise, and an innocent model trained from the same start."""
    folder = tmp_path_factory.mktemp(request.param)
    sites = array_sites(folder, DIGITS.images[:600], DIGITS.target[:600])
    settings = study(sites, model={"kind": request.param}, training={"rounds": 9})
    silomark.train(settings, folder / "run")
    prepared = prepare_study(settings)
    learner = prepared.learner("north")
    learner.adopt(learner.statistics())
    thief = Thief(learner, prepared.layout.matrices)
    hidden = disguise(thief, read_model(copy_of(folder / "run"))[0], permute=True, rescale=True)
    return folder / "run", hidden, thief.tuned(prepared.start, 9, 0.05)


def test_permuted_and_rescaled_copy_is_verified_and_traced(trained):
    run, hidden, _ = trained
    without_reference = silomark.load_key(key_of(run))
    assert not silomark.verify(hidden, without_reference).marked
    verdict = silomark.verify(hidden, key_of(run))
    assert verdict.view.startswith("realigned")
    assert verdict.score > 0.8 * silomark.verify(copy_of(run), without_reference).score
    found = silomark.trace(hidden, key_of(run), data=run.parent / "east.npz")
    assert [evidence.recipient for evidence in found.accused] == ["north"]


def test_realignment_keeps_an_innocent_models_p_value_honest(trained):
    run, _, innocent = trained
    like = silomark.load_key(key_of(run)).model_copy(update={"recipients": ()})
    suspect = Suspect(innocent, like, read_model(run / "coordinator/start.safetensors")[0])
    keys = [
        like.model_copy(
            update={
                "seeds": {"mark": SecretStr(f"{n:064x}")},
                "withheld": {"pilot": "", "fingerprint": ""},
            }
        )
        for n in range(100)
    ]
    p_values = [judge(suspect, key).p_value for key in keys]
    assert stats.kstest(p_values, "uniform", alternative="greater").pvalue > 0.01


def shuffled_resnet(weights, random):
    """Permute every channel: inside each block, and along each stage's residual stream."""
    weights = dict(weights)

    def permute(producers, consumers):
        order = random.permutation(len(weights[f"{producers[0]}.weight"]))
        for name, array in weights.items():
            layer = name.rpartition(".")[0]
            array = array[order] if layer in producers and array.ndim else array
            weights[name] = array[:, order] if layer in consumers and array.ndim > 1 else array

    for stage in (1, 2, 3, 4):
        blocks, after = [f"layer{stage}.{n}" for n in (0, 1)], f"layer{stage + 1}.0"
        stream = [f"{block}.{part}" for block in blocks for part in ("conv2", "bn2")]
        entry = ["conv1", "bn1"] if stage == 1 else [f"{blocks[0]}.downsample.{n}" for n in (0, 1)]
        onward = ["fc"] if stage == 4 else [f"{after}.conv1", f"{after}.downsample.0"]
        permute(stream + entry, [f"{b}.conv1" for b in blocks[stage > 1 :]] + onward)
        for block in blocks:
            permute([f"{block}.conv1", f"{block}.bn1"], [f"{block}.conv2"])
    return weights


def test_resnet_with_every_channel_permuted(tmp_path):
    model, x = ResNet18(3, 10).eval(), torch.randn(2, 3, 32, 32)
    original = {name: array.copy() for name, array in read_model(model)[0].items()}
    silomark.mark(original, tmp_path / "key", tmp_path / "marked")
    marked = read_model(tmp_path / "marked")[0]
    hidden, outputs = shuffled_resnet(marked, np.random.default_rng(0)), []
    for weights in (marked, hidden):
        model.load_state_dict(to_state_dict(weights))
        outputs.append(model(x))
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
    assert not silomark.verify(hidden, tmp_path / "key").marked
    assert silomark.verify(hidden, tmp_path / "key", reference=original).score > 1000
