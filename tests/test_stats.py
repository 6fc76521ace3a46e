"""Joint statistics against SciPy, pandas and statsmodels on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import cli, cli_json, patients, table_study
from scipy import stats

import silomark
from silomark.errors import StudyError
from silomark.study.writing import study_text


def hospitals():
    frames = [patients(rows, seed) for seed, rows in enumerate((400, 150, 3))]
    for frame in frames:
        frame["stage"] = frame.index % 3
        frame["stamp"] = 1.7e9 + frame.cost % 7  # A large mean beside a small spread.
        frame.loc[frame.index % 11 == 5, "pressure"] = np.nan
    return frames


POOLED = pd.concat(hospitals(), ignore_index=True)
NUMBERS = ["age", "pressure", "cost", "stage", "stamp"]


@pytest.fixture(scope="module", params=["masked", "shares", "ckks"])
def found(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stats")
    study = table_study(folder, frames=hospitals(), aggregation={"mode": request.param})
    return silomark.stats(study, predictors=["AGE", "pressure", "smoker"])


@pytest.mark.parametrize("name", NUMBERS)
def test_summaries(found, name):
    summary, values = found.numbers[name], POOLED[name].dropna()
    assert summary.count == len(values)
    assert (summary.mean, summary.variance) == pytest.approx((values.mean(), values.var()), 1e-7)
    assert len(summary.quantiles) == 5
    assert summary.resolution <= values.std() / 50
    for share, value in summary.quantiles.items():
        exact = np.quantile(values, int(share[:-1]) / 100, method="inverted_cdf")
        assert 0 <= value - exact < summary.resolution
    for one in summary.histogram:
        low, high = (-np.inf if one.low is None else one.low), one.high or np.inf
        assert one.count == values.between(low, high, "right").sum() >= 10
    assert sum(one.count for one in summary.histogram) == (0 if name == "stage" else len(values))


def test_tests_and_correlations(found):
    for name in ("smoker", "stage"):
        expected = pd.crosstab(POOLED[name], POOLED.outcome)
        table, test = found.tables[name], stats.chi2_contingency(expected, correction=False)
        assert table.counts == expected.to_numpy().tolist()
        assert (table.chi_squared, table.p_value, table.degrees_of_freedom) == pytest.approx(
            test[:3]
        )
    for name in NUMBERS[:-1]:
        ill, well = (group[name].dropna() for _, group in POOLED.groupby("outcome"))
        ours, theirs = found.t_tests[name], stats.ttest_ind(well, ill, equal_var=False)
        assert (ours.t, ours.degrees_of_freedom) == pytest.approx((theirs.statistic, theirs.df))
        assert ours.p_value == pytest.approx(theirs.pvalue, rel=1e-6, abs=0)
    np.testing.assert_allclose(pd.DataFrame(found.correlations), POOLED[NUMBERS].corr(), atol=1e-7)


def assert_same_fit(ours, theirs):
    assert ours.rows == theirs.nobs
    assert len(ours.terms) == len(theirs.params)
    for name, term in ours.terms.items():
        column, _, level = name.partition(" = ")
        key = f"{column}[T.{level}]" if level else name.replace("(intercept)", "Intercept")
        expected = theirs.params[key], theirs.bse[key], theirs.pvalues[key]
        assert (term.estimate, term.standard_error, term.p_value) == pytest.approx(
            expected, rel=1e-6, abs=0
        )


def test_logistic_regression(found):
    rows = POOLED.assign(well=(POOLED.outcome == "well") * 1)
    assert_same_fit(found.regression, smf.logit("well ~ age + pressure + smoker", rows).fit(disp=0))


def test_linear_regression_through_the_command(tmp_path):
    (tmp_path / "s.toml").write_text(study_text(table_study(tmp_path, frames=hospitals()), {}))
    words = "stats", tmp_path / "s.toml", "--outcome", "cost", "--predictors", "age,pressure,smoker"
    found = silomark.Statistics.model_validate(cli_json(*words))
    assert_same_fit(found.regression, smf.ols("cost ~ age + pressure + smoker", POOLED).fit())
    assert "Linear regression of cost" in cli(*words, "--report", tmp_path / "page.html").stdout
    assert (tmp_path / "page.html").read_text().count("<svg") == 4
    assert cli(*words, "--report", tmp_path / "page.html").exit_code == 2


def test_small_cells_are_never_shown(tmp_path):
    frames = hospitals()
    for frame in frames:
        frame["dose"] = np.nan
    frames[0].loc[:1, ["smoker", "stage", "dose", "cost"]] = ["<pipe>", 7, 1234.5, 98765.0]
    found = silomark.stats(table_study(tmp_path, frames=frames), report=tmp_path / "page.html")
    assert found.numbers["dose"].mean is found.correlations["dose"]["age"] is None
    assert "stage" not in {*found.numbers, *found.t_tests}
    assert found.tables["stage"].levels == ["0", "1", "2 or 7"]
    assert all(min(map(min, table.counts)) >= 10 for table in found.tables.values())
    assert sum(map(sum, found.tables["smoker"].counts)) == len(POOLED)
    assert "too few rows" in found.notes[-1]
    assert "1234" not in str(found.numbers["dose"])
    assert "<pipe>" not in (tmp_path / "page.html").read_text()


def test_a_number_as_the_label_and_columns_that_break_a_fit(tmp_path):
    frames = [frame.assign(twice=frame.age * 2, constant=0.1) for frame in hospitals()]
    study = table_study(tmp_path, frames=frames, data={"label": "cost"})
    found = silomark.stats(study)
    assert (found.regression, found.classes, found.t_tests) == (None, [], {})
    assert "repeats others" in found.notes[-1]
    assert found.numbers["constant"].variance == 0
    assert [*silomark.stats(study, predictors=["age", "constant"]).regression.terms] == [
        *("(intercept)", "age")
    ]
    with pytest.raises(StudyError, match="Did you mean 'pressure'"):
        silomark.stats(study, predictors=["presure"])
