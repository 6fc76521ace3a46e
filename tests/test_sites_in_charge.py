"""The parts of a study across machines that need no FLARE process."""

import json
import threading
import time
from multiprocessing.connection import Client, Listener

import numpy as np
import pytest
from helpers import SITES, array_sites, patients, study, table_study

from silomark.data.describing import describe, merge
from silomark.data.sites import read_sites
from silomark.data.sources import open_source
from silomark.engines.flare.ends import _Relayed
from silomark.engines.pipes import receive_frames, send_frames
from silomark.errors import ProtocolError, StudyError
from silomark.jobs.deployed.attending import _Guarded
from silomark.jobs.deployed.policy import SiteSettings
from silomark.study.loading import read_study
from silomark.study.writing import study_text


def described(settings):
    sources = {site: open_source(path, settings.data) for site, path in settings.sites.items()}
    return {site: describe(source, settings.data)[0] for site, source in sources.items()}


def test_merged_descriptions_give_the_schema_of_the_pooled_files(tmp_path):
    first, second, third = (patients(90, seed).assign(note="x") for seed in range(3))
    second = second[second.smoker != "never"].rename(columns=str.upper).iloc[:, ::-1]
    third = third[third.outcome == "well"].assign(cost=np.nan).drop(columns="note")
    settings = table_study(tmp_path, frames=[first, second, third])
    merged = merge(described(settings), settings.data)
    assert merged.schema == read_sites(settings)[0].schema
    assert merged.left_out == {"note": "not offered by south"}


def test_arrays_are_described_by_shape_and_classes(tmp_path):
    settings = study(array_sites(tmp_path, np.ones((60, 1, 4, 4)), np.arange(60) // 20))
    assert merge(described(settings), settings.data).schema == read_sites(settings)[0].schema


def test_a_description_holds_no_value_of_one_patient(tmp_path):
    frames = [
        patients(90, seed).assign(name=lambda f: "Name " + f.cost.astype(str)) for seed in range(3)
    ]
    frames[0].loc[0, "smoker"] = "cigars since 1961"
    frames[1] = frames[1][:9].assign(age=[41, 43, 47, 53, 59, 61, 67, 71, 73])
    settings = table_study(tmp_path, frames=frames, data={"label": "age"})
    sent = [one.model_dump_json() for one in described(settings).values()]
    assert not any(character.isdigit() for character in "".join(sent))
    assert merge(described(settings), settings.data).schema.data.task == "regression"


@pytest.mark.parametrize(
    ("sections", "allowance"),
    [
        ({"aggregation": {"mode": "plain"}}, {"allow_plain": True}),
        ({"aggregation": {"min_sites": 2}}, {"min_sites": 2}),
        ({"model": {"kind": "os:system"}}, {"allow_builders": ["os:system"]}),
    ],
)
def test_policy_refuses_what_it_does_not_allow(tmp_path, sections, allowance):
    settings = study(dict.fromkeys(SITES, ""), **{"model": {"kind": "mlp"}} | sections)
    with pytest.raises(StudyError, match=next(iter(allowance))):
        SiteSettings(name="north", data="").check(settings, tmp_path)
    SiteSettings(name="north", data="", **allowance).check(settings, tmp_path)


def test_a_study_is_the_same_after_its_trip_as_text(tmp_path):
    mark = {"method": "projection", "projection": {"bits": 32}}
    training = {"class_weights": {"very ill": 2.5}}
    settings = study(dict.fromkeys(SITES, "x"), watermark=mark, training=training)
    assert read_study(study_text(settings, {}), tmp_path, "").digest() == settings.digest()


def test_errors_stay_at_the_site_and_quote_no_value(tmp_path, caplog):
    class Failing:
        def handle(self, request):
            yield b"half of a reply"
            raise ValueError(patients(1).cost[0])

    assert list(_Guarded(Failing(), tmp_path / "sent").handle([b"?"])) == [b"SMRK\x01Refused {}"]
    assert json.loads((tmp_path / "sent").read_text())["clear"] == ["Refused {}"]
    assert "ValueError" in caplog.text
    assert str(patients(1).cost[0]) not in caplog.text


def test_a_slow_or_lost_site_is_left_out_at_the_deadline():
    def relay(name, answer):
        with Client(listener.address) as pipe:
            pipe.send_bytes(name)
            answer(pipe, list(receive_frames(pipe)))

    answers = {
        b"quick": send_frames,
        b"slow": lambda pipe, _: pipe.poll(10),
        b"lost": lambda pipe, _: pipe.send_bytes(b"half"),
    }
    with Listener() as listener:
        sites = [name.decode() for name in answers]
        transport = _Relayed(listener, dict(zip(sites, sites, strict=True)), deadline=1)
        for pair in answers.items():
            threading.Thread(target=relay, args=pair).start()
        assert transport.reachable(sites, patient=True) == sites
        began, found = time.monotonic(), {}
        for site, reply in transport.exchange(sites, lambda _: [b"a", b"b"]):
            try:
                found[site] = list(reply)
            except ProtocolError:
                found[site] = None
        assert found == {"quick": [b"a", b"b"], "lost": None}
        assert time.monotonic() - began >= 1
        assert "slow" not in transport.reachable(sites, patient=False)


@pytest.mark.parametrize("frames", [[bytes(600)] * 2, ["text"], [b""], b"not a list"])
def test_the_relay_refuses_oversized_and_malformed_pieces(frames, monkeypatch):
    relay = pytest.importorskip("silomark.engines.flare.relay")
    monkeypatch.setenv("SILOMARK_MESSAGE_LIMIT", "1000")
    assert relay._Inbox().take({"frames": [bytes(600)], "last": True})
    with pytest.raises(ConnectionError):
        relay._Inbox().take({"frames": frames})
