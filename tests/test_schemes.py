"""The published schemes, and verification by queries."""

import itertools
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pytest
from helpers import array_sites, cli, cli_json, copy_of, key_of, study, write_sites
from scipy import ndimage, stats
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.neighbors import KNeighborsClassifier

import silomark
from silomark.models.weights import read_model
from silomark.schemes import embedding
from silomark.schemes.base import Access
from silomark.schemes.triggers import Probe, other_labels
from silomark.study.writing import study_text
from silomark.watermark.key import IN_WEIGHTS, SCHEMES

X, Y = load_digits(return_X_y=True)
IMAGES = (ndimage.zoom(X.reshape(-1, 8, 8), (1, 2, 2), order=1) * 15).astype(np.uint8)
PLAIN = {"aggregation": {"mode": "plain"}, "watermark": {"enabled": False}}


def trained(folder, sites, **sections):
    planned = study(sites, training={"rounds": 8}, **PLAIN | sections)
    (folder / "study.toml").write_text(study_text(planned, {}))
    silomark.train(planned, folder / "run")
    return folder


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return trained(folder, array_sites(folder, IMAGES, Y), model={"kind": "mlp"})


def cancer_sites(folder):
    frame = load_breast_cancer(as_frame=True).frame
    frame = frame.assign(
        ward=np.resize(["a", "b", "c", "d"], len(frame)),
        target=np.where(frame.target, "benign", "malign"),
    )
    return write_sites(folder, [frame[n::3] for n in range(3)])


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    trained(folder, cancer_sites(folder), data={"label": "target"})
    mark(folder, folder, "adi")
    return folder


def mark(source, folder, scheme, *more, out="marked"):
    words = "mark", copy_of(source / "run"), "--study", source / "study.toml", "--scheme", scheme
    return cli_json(*words, "--key", folder / "key", "--out", folder / out, *more)


def predictor(model):
    return lambda rows: silomark.predict(model, rows).predictions


def test_the_p_value_is_that_of_trying_every_key():
    groups, true = np.array([0, 0, 0, 1, 1, 2]), np.array([0, 0, 0, 1, 1, 2])
    probe, answers = (
        Probe(groups, groups, other_labels(true, 4), bytes(32)),
        np.array([1, 1, 2, 3, 3, 0]),
    )
    hits = [
        np.sum(answers == probe.options[np.array(choice)[groups], range(6)])
        for choice in itertools.product(range(3), repeat=3)
    ]
    expected = np.mean(np.array(hits) >= np.sum(answers == probe.labels))
    assert 10 ** probe.reading(answers).log10_p == pytest.approx(expected)
    single = Probe(np.arange(100), np.arange(100), np.tile(np.arange(10)[:, None], 100), bytes(32))
    found = single.reading(np.where(np.arange(100) < 33, single.labels, -1) * 1)
    assert 10**found.log10_p <= stats.binom.sf(32, 100, 0.1) < 1e-9


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name not in IN_WEIGHTS])
def test_each_scheme_marks_a_model_and_clears_the_original(images, tmp_path, scheme):
    done = mark(images, tmp_path, scheme)
    found = cli_json("verify", tmp_path / "marked", "--key", tmp_path / "key")
    assert found["method"] == scheme and found["wdr"] > 0.75 and done["cost"] < 0.06
    assert found["evidence"] == ("decoys" if scheme == "riga" else "exact")
    assert found["p_value"] <= (1e-3 if scheme == "riga" else 1e-9)
    cli_json("verify", copy_of(images / "run"), "--key", tmp_path / "key", code=1)
    silomark.export_judge_key(tmp_path / "key", tmp_path / "judge")
    assert silomark.verify(tmp_path / "marked", tmp_path / "judge", report=tmp_path / "page").marked


def test_rigas_extractor_with_a_wrong_message_gives_no_small_p_value(images, tmp_path):
    mark(images, tmp_path, "riga")
    scheme = embedding.opened(silomark.load_key(tmp_path / "key"))
    suspect = Access(None, read_model(tmp_path / "marked")[0])
    assert sum(scheme.rekeyed().read(suspect).log10_p <= -2 for _ in range(60)) <= 4


def test_recipients_are_traced_by_queries(images, tmp_path):
    for name in ("A", "B"):
        mark(images, tmp_path, "zhang-content", "--recipient", name, out=name)
    for name in ("A", "B"):
        (found,) = silomark.trace(predictor(tmp_path / name), tmp_path / "key").accused
        assert found.recipient == name
    cli_json("trace", copy_of(images / "run"), "--key", tmp_path / "key", code=1)
    export = "queries", tmp_path / "key", "--out", tmp_path / "queries.npz"
    assert "real training images" in cli_json(*export, code=2)["error"]
    cli_json(*export, "--send-samples")
    (tmp_path / "answers.csv").write_text(cli("predict", tmp_path / "B", export[-1]).stdout)
    found = cli_json("trace", tmp_path / "answers.csv", "--answers", "--key", tmp_path / "key")
    assert [one["recipient"] for one in found["accused"]] == ["B"]


@pytest.mark.parametrize("scheme", ["zhang-content", "zhang-noise", "namba"])
def test_a_tables_queries_are_valid_rows_and_nobodys(table, tmp_path, scheme):
    mark(table, tmp_path, scheme, *["--from-scratch"] * (scheme == "zhang-noise"))
    cli_json("queries", tmp_path / "key", "--out", tmp_path / "queries.csv")
    asked = pd.read_csv(tmp_path / "queries.csv")
    real = pd.concat(map(pd.read_csv, table.glob("*t*.csv")))
    assert set(asked.ward) == set("abcd") and asked.merge(real).empty
    assert asked["mean area"].between(*real["mean area"].agg(["min", "max"])).all()
    answers = cli("predict", tmp_path / "marked", tmp_path / "queries.csv").stdout
    (tmp_path / "answers.csv").write_text(answers.upper().replace(",", ";"))
    assert silomark.verify(silomark.Answers(tmp_path / "answers.csv"), tmp_path / "key").marked


@contextmanager
def served(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            rows = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
            status, body = answer(pd.DataFrame(rows))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/predict"
        server.shutdown()


def test_an_endpoint_is_retried_and_spared(table):
    times = []

    def flaky(rows):
        times.append(time.monotonic())
        return (
            (503, {})
            if len(times) % 3 == 1
            else (200, {"predictions": predictor(table / "marked")(rows)})
        )

    with served(flaky) as url:
        assert cli_json("verify", url, "--key", table / "key", "--rate", 50)["wdr"] > 0.95
    assert np.diff(times).min() >= 1 / 50


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda rows: (401, {}), "status 401"),
        (lambda rows: (200, {"predictions": [1]}), "one for each"),
        (lambda rows: (200, ["maybe"] * len(rows)), "not among the labels"),
        (lambda rows: time.sleep(0.3) or (200, []), "Timeout"),
    ],
)
def test_a_failing_endpoint_gives_no_verdict(table, answer, cause):
    with served(answer) as url, pytest.raises(silomark.SilomarkError, match=cause):
        silomark.verify(silomark.Endpoint(url, timeout=0.2, retries=1, rate=1000), table / "key")


def test_one_encrypted_run_carries_a_white_box_and_a_black_box_mark(tmp_path):
    marks = {"triggers": True, "site_triggers": True}
    planned = study(
        cancer_sites(tmp_path),
        data={"label": "target"},
        watermark=marks,
        training={"rounds": 20, "local_epochs": 3},
    )
    run = tmp_path / "run"
    assert silomark.train(planned, run).accuracy > 0.9
    assert silomark.verify(copy_of(run), key_of(run)).method == "additive"
    for key in (key_of(run), run / "sites/east/local.key"):
        assert silomark.verify(predictor(copy_of(run)), key, reference=copy_of(run, "south")).marked
    assert silomark.verify(copy_of(run), key_of(run), by_queries=True).method == "adi"
    start = run / "coordinator/start.safetensors"
    assert not silomark.verify(start, key_of(run), by_queries=True, reference=copy_of(run)).marked


def test_dawn_changes_few_answers_always_alike_and_they_reach_a_copy(table, tmp_path):
    honest, x = KNeighborsClassifier(1).fit(X, Y), np.random.default_rng(0).random((6000, 64)) * 16
    dawn = silomark.Dawn(honest.predict_proba, table / "key", tmp_path, classes=10)
    answers = dawn(x, "thief").argmax(axis=1)
    assert 0 < np.mean(answers != honest.predict(x)) < 0.007
    assert (dawn(x[::-1].astype("f4"), "thief").argmax(axis=1) == answers[::-1]).all()
    dawn(x + 1, "other")
    copy = KNeighborsClassifier(1).fit(x, answers)
    assert dawn.verify(copy.predict, "thief").marked
    assert not dawn.verify(honest.predict, "thief").marked
    assert not dawn.verify(lambda rows: copy.predict(rows + 9), "other").marked


def test_compare_scores_and_recommends(compared):
    report = json.loads((compared / "compare.json").read_text())
    assert report["recommended"]["weights"] == "additive" and list(report["skipped"]) == [
        "li on mlp"
    ]
    assert all(len(scores) == 9 for scores in report["scores"].values())
    assert not any(trial["false_alarms"] for trial in report["trials"])
    assert not report["trials"][0]["attacks"]["extraction"]["marked"]


def test_what_cannot_work_is_refused_and_leaves_nothing(table, tmp_path):
    model, files = copy_of(table / "run"), ("--key", tmp_path / "key", "--out", tmp_path / "out")
    for words, cause in (
        (["--scheme", "adi"], "--study"),
        (["--scheme", "zhang"], "Did you mean"),
        (["--scheme", "guo", "--study", table / "study.toml"], "images only"),
        (["--scheme", "adi", "--study", table / "study.toml", "--recipient", "A"], "recipient"),
    ):
        assert cause in cli_json("mark", model, *files, *words, code=2)["error"]
    assert not list(tmp_path.iterdir())
