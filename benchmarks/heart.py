"""`init` and `train` on the four UCI heart hospitals, beside pooled logistic regression."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from studies import heart_study, scratch, spread

import silomark
from silomark.data.splitting import split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds the four processed.*.data files")
parser.add_argument("--seeds", type=int, default=10)
options = parser.parse_args()


def pooled_regression(study):
    """Read by NumPy, not by silomark; only the split is shared."""
    train, test = [], []
    for site, path in study.sites.items():
        rows = np.genfromtxt(path, delimiter=",")
        rows[rows[:, 4] == 0, 4] = np.nan
        kept, held = split(len(rows), None, share=0.2, seed=study.seed, site=site)
        train.append(rows[kept])
        test.append(rows[held])
    train, test = np.concatenate(train), np.concatenate(test)
    model = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression())
    model.fit(train[:, :-1], train[:, -1] > 0)
    x, y = test[:, :-1], test[:, -1] > 0
    return model.score(x, y), roc_auc_score(y, model.predict_proba(x)[:, 1])


results = []
with scratch() as folder:
    heart = heart_study(options.folder, folder)
    for seed in range(options.seeds):
        study = heart.model_copy(update={"seed": seed})
        report = silomark.train(study, folder / str(seed))
        assert report.verdict.marked
        ours = report.accuracy, report.metrics.auc, report.wdr, report.verdict.score, report.seconds
        results.append((*ours, *pooled_regression(study)))
names = "accuracy", "AUC", "WDR", "z", "seconds", "regression's accuracy", "regression's AUC"
for name, values in zip(names, zip(*results, strict=True), strict=True):
    print(f"{name}: {spread(values, 3)}")
