import gzip
import struct

import numpy as np
import pytest
from helpers import SITES, array_sites, cli_json, copy_of, study
from PIL import Image
from sklearn.datasets import load_digits

import silomark
from silomark.data.sites import read_sites
from silomark.errors import DataError

DIGITS = load_digits()
PIXELS, LABELS = (DIGITS.images[:600] * 15).astype(np.uint8), DIGITS.target[:600]


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def write_images(folder, pixels, labels):
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / f"digit {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"digit {label}" / f"{number:03}.PNG")
    (folder / ".DS_Store").write_text("junk")
    (folder / f"digit {labels[0]}" / "._000.PNG").write_text("junk")
    return folder


def test_idx_and_npz_hold_the_same_rows(tmp_path):
    write_idx(tmp_path / "a-images-idx3-ubyte.gz", PIXELS)
    write_idx(tmp_path / "a-labels-idx1-ubyte.gz", LABELS)
    np.savez(tmp_path / "b.npz", X=PIXELS[..., None], Y=LABELS[:, None].astype(float))
    np.savez_compressed(tmp_path / "c.npz", x=PIXELS[:, None], y=LABELS.astype(str))
    names = "a-images-idx3-ubyte.gz", "b.npz", "c.npz"
    for rows in read_sites(study({name[0]: tmp_path / name for name in names}))[1].values():
        assert (rows.x == PIXELS[:, None]).all()
        assert (rows.y == LABELS).all()


@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_arrays_with_gaps_train(tmp_path, kind):
    x = np.where(np.random.default_rng(0).random(PIXELS.shape) < 0.02, np.nan, PIXELS)
    settings = study(
        array_sites(tmp_path, x, LABELS), model={"kind": kind}, training={"rounds": 12}
    )
    report = silomark.train(settings, tmp_path / "run")
    assert report.accuracy > 0.8
    assert report.metrics.imputed_cells == np.isnan(x).sum()
    assert np.mean(silomark.predict(copy_of(tmp_path / "run"), PIXELS).predictions == LABELS) > 0.8


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "never unpickled"),
        ({"images": PIXELS, "labels": LABELS}, "needs x and y"),
        ({"x": PIXELS}, "no labels"),
        ({"x": PIXELS, "y": np.eye(10)[LABELS]}, "one-hot"),
        ({"x": PIXELS[:, :4], "y": LABELS}, "same shape"),
        ({"x": np.full((600, 8, 8), np.inf), "y": LABELS}, "row 1: x is infinite"),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, message):
    sites = array_sites(tmp_path, PIXELS, LABELS)
    np.savez(sites["south"], **arrays)
    with pytest.raises(DataError, match=message):
        read_sites(study(sites))


def test_image_folders_from_init_to_predictions(tmp_path):
    folders = [write_images(tmp_path / s, PIXELS[n::3], LABELS[n::3]) for n, s in enumerate(SITES)]
    assert cli_json("init", *folders, "--out", tmp_path / "s.toml")["model"] == "cnn"
    assert cli_json("train", tmp_path / "s.toml", "--out", tmp_path / "run")["accuracy"] > 0.85
    Image.fromarray(PIXELS[0]).resize((32, 32)).convert("RGB").save(tmp_path / "new.jpg")
    found = silomark.predict(copy_of(tmp_path / "run"), tmp_path / "new.jpg")
    assert (found.rows, found.predictions) == (["new.jpg"], ["digit 0"])


def test_sixteen_bit_images_are_not_clipped_and_broken_ones_are_named(tmp_path):
    depths = [PIXELS[:10], PIXELS[:10].astype(np.uint16) * 257, PIXELS[:10]]
    sites = {
        s: write_images(tmp_path / s, x, LABELS[:10]) for s, x in zip(SITES, depths, strict=True)
    }
    for rows in read_sites(study(sites))[1].values():
        assert (rows.x == PIXELS[:10, None]).all()
    (tmp_path / "south/digit 3/cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(DataError, match=r"cut\.png cannot be read"):
        read_sites(study(sites))
