import pytest

import silomark
from silomark.errors import StudyError

STUDY = 'owner = "Us"\n[sites]\na = "a.csv"\nb = "sub/b.csv"\nc = "c.csv"\n'


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "study.toml").write_bytes(text.encode(encoding))
    return silomark.load_study(tmp_path / "study.toml")


def test_defaults_are_safe_and_paths_follow_the_file(tmp_path):
    study = load(tmp_path, STUDY)
    assert (study.aggregation.mode, study.aggregation.min_sites) == ("masked", 3)
    assert (study.watermark.enabled, study.watermark.method) == (True, "additive")
    assert study.sites["b"] == tmp_path / "sub" / "b.csv"


def test_file_as_windows_saves_it(tmp_path):
    typed = STUDY.replace('"sub/b.csv"', r"'sub\b.csv'") + '[aggregation]\nmode = "Masked"\n'
    assert load(tmp_path, typed.replace("\n", "\r\n"), "utf-8-sig") == load(tmp_path, STUDY)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("[training]\nround = 3", "training.round: unknown setting. Did you mean 'rounds'"),
        ("[trainig]\nrounds = 3", "Did you mean 'training'"),
        ("[model]\nrounds = 3", "Did you mean 'training.rounds'"),
        ("[training]\nrounds = 0\nfraction = 2", r"(?s)rounds: .*fraction: "),
        ("[training]\nlearning_rate = nan", "finite"),
        ("[model]\nkind = 'vgg'", "linear, mlp, cnn, resnet18"),
        ("[aggregation]\nmode = 'secret'", "'ckks' or 'plain'"),
        ("[aggregation]\nmode = 'masked'\n[watermark]\nmethod = 'projection'", 'mode = "ckks"'),
        ("[aggregation]\nthreshold = 4", "above the 3 sites"),
        ("[aggregation]\nmin_sites = 4", "min_sites = 3"),
        ("[privacy]\nlevel = 'record'", "privacy.epsilon: this setting is required"),
        ("[watermark.projection]\nbits = 32", "need the method 'projection'"),
        (
            "[watermark]\nmethod = 'projection'\nprojection.loss = 'relu'",
            "cannot run on ciphertext",
        ),
        ("'../up' = 'd.csv'", "site's name"),
        ("A = 'd.csv'", "letter case"),
        ("[training]\nrounds = three", "line 7"),
        ("d = " + "[" * 5000, "not valid TOML"),
    ],
)
def test_wrong_setting_is_named(tmp_path, more, message):
    with pytest.raises(StudyError, match=message):
        load(tmp_path, STUDY + more)


def test_a_small_fraction_never_draws_fewer_than_min_sites(tmp_path):
    assert load(tmp_path, STUDY + "[training]\nfraction = 0.1").sites_per_round == 3
