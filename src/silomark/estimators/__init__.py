"""Differentially private estimators for scikit-learn.

Each fit spends its `epsilon` once. `bounds` are required, and values beyond them are clipped.
The number of rows is public, and so is the set of labels unless `classes` states it.
"""

from silomark.estimators.bayes import GaussianNB
from silomark.estimators.clusters import GaussianMixture, KMeans
from silomark.estimators.linear import LinearRegression
from silomark.estimators.margins import LinearSVC, LogisticRegression
from silomark.estimators.trees import DecisionTreeClassifier, RandomForestClassifier

__all__ = [
    "DecisionTreeClassifier",
    "GaussianMixture",
    "GaussianNB",
    "KMeans",
    "LinearRegression",
    "LinearSVC",
    "LogisticRegression",
    "RandomForestClassifier",
]
