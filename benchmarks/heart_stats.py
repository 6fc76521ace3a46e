"""`stats` on the four UCI heart hospitals, against SciPy and statsmodels on the pooled rows."""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import stats
from studies import HEART_COLUMNS, heart_study, scratch

import silomark

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds the four processed.*.data files")
options = parser.parse_args()

with scratch() as folder:
    study = heart_study(options.folder, folder)
rows = pd.concat(
    (pd.read_csv(path, names=HEART_COLUMNS, na_values="?") for path in study.sites.values()),
    ignore_index=True,
)
rows = rows.assign(chol=rows.chol.mask(rows.chol == 0), num=(rows.num > 0) * 1)
began = time.perf_counter()
found = silomark.stats(study, smallest_cell=3)
print(f"{time.perf_counter() - began:.2f} s")

pairs = {"moments": [], "correlations": [], "chi-squared": [], "t-tests": [], "regressions": []}
steps = []
for name, summary in found.numbers.items():
    values = rows[name].dropna()
    pairs["moments"] += [(summary.mean, values.mean()), (summary.variance, values.var())]
    pairs["correlations"] += [
        (r, values.corr(rows[n])) for n, r in found.correlations[name].items()
    ]
    for share, value in summary.quantiles.items():
        exact = np.quantile(values, int(share[:-1]) / 100, method="inverted_cdf")
        steps.append(abs(value - exact) / summary.resolution)
for name, table in found.tables.items():
    test = stats.chi2_contingency(pd.crosstab(rows[name], rows.num), correction=False)
    pairs["chi-squared"] += [(table.chi_squared, test.statistic), (table.p_value, test.pvalue)]
for name, ours in found.t_tests.items():
    groups = (rows[name][rows.num == side].dropna() for side in (1, 0))
    test = stats.ttest_ind(*groups, equal_var=False)
    pairs["t-tests"] += [(ours.t, test.statistic), (ours.p_value, test.pvalue)]
whole = rows.dropna()
for outcome, model in (("num", sm.Logit), ("thalach", sm.OLS)):
    inputs = sm.add_constant(whole.drop(columns=["num", outcome]))
    fit = model(whole[outcome], inputs).fit(disp=0)
    terms = silomark.stats(study, outcome=outcome).regression.terms.values()
    ours = [(term.estimate, term.standard_error, term.p_value) for term in terms]
    pairs["regressions"] += zip(
        np.ravel(ours, "F"), [*fit.params, *fit.bse, *fit.pvalues], strict=True
    )
for name, compared in pairs.items():
    ours, theirs = np.array(compared).T
    print(f"{name}: {len(ours)} figures, {np.abs(ours / theirs - 1).max():.0e} apart at most")
print(f"quantiles: {len(steps)} figures, {max(steps):.2f} of their resolution apart at most")
