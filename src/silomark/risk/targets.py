"""The models that can be audited: what they answer, and how to train more like them."""

import warnings
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from scipy import special

from silomark.data.decoding import as_frame
from silomark.data.schema import Array, Schema
from silomark.errors import ModelError
from silomark.training.bench import Bench, Examples
from silomark.training.loop import forward

_MOST_EPOCHS, _FEWEST_STEPS, _CHECKS = 30, 1200, 24
_TINY = 1e-30


class Target(ABC):
    schema: Schema

    @abstractmethod
    def outputs(self, x: Array) -> Array:
        """Each class's log-probability, or a regression's value."""

    @abstractmethod
    def shadow(self, rows: Examples, seed: int, loss: float) -> "Target":
        """One like it, trained on these rows. `loss` is this one's on its own."""

    def ascend(self, x: Array, y: Array) -> Array | None:
        """Inputs near `x` that the weights most take for `y`. None without gradients."""
        return None

    def checked_outputs(self, x: Array) -> Array:
        if np.isnan(outputs := self.outputs(x)).any():
            raise ModelError("The model answers NaN. Check the rows for absurdly large values.")
        return outputs

    def loss(self, rows: Examples) -> float:
        return float(losses(self.checked_outputs(rows.x), rows.y).mean())


def losses(outputs: Array, y: Array) -> Array:
    return np.asarray((outputs - y) ** 2 if outputs.ndim == 1 else -outputs[np.arange(len(y)), y])


def fits(outputs: Array, y: Array) -> Array:
    """How well each row is fitted, on a scale that is nearly normal (Carlini et al. 2022)."""
    if outputs.ndim == 1:
        return np.asarray(-np.log(np.abs(outputs - y) + 1e-6 * (y.std() or 1)))
    others = np.where(np.arange(outputs.shape[1]) == y[:, None], -np.inf, outputs)
    return np.asarray(-losses(outputs, y) - special.logsumexp(others, axis=1))


class Network(Target):
    def __init__(self, bench: Bench) -> None:
        self._bench, self.schema = bench, bench.schema

    def outputs(self, x: Array) -> Array:
        found = self._bench.outputs(x)
        return special.log_softmax(found, axis=1) if self._bench.classes else found

    def shadow(self, rows: Examples, seed: int, loss: float) -> Target:
        """The recipe is unknown, so it trains until it fits its rows as well as this one does."""
        bench = self._bench.fresh(seed, rows)
        made, most = Network(bench), max(_FEWEST_STEPS, bench.steps_in(_MOST_EPOCHS))
        for _ in range(_CHECKS):
            bench.fit(most // _CHECKS, 2e-3, rounds=1)
            if made.loss(rows.at(slice(500))) <= loss:
                break
        return made

    def ascend(self, x: Array, y: Array) -> Array | None:
        bench = self._bench
        if self.schema.form == "table" or not bench.classes or x.dtype == np.int64:
            return None
        known = np.nan_to_num(bench.test.x)
        low, high, found = float(known.min()), float(known.max()), np.nan_to_num(x).astype(float)
        for _ in range(60):
            inputs = bench.inputs(found.astype(np.float32)).requires_grad_()
            logits = forward(bench.model.eval(), inputs, classifies=True)
            (slopes,) = torch.autograd.grad(logits.log_softmax(1)[range(len(y)), y].sum(), inputs)
            steps = slopes / (slopes.abs().amax(tuple(range(1, x.ndim)), keepdim=True) + _TINY)
            found = (found + (high - low) / 20 * steps.numpy()).clip(low, high)
        return found.astype(np.float32)


class Estimator(Target):
    """Anything that follows scikit-learn's conventions, pipelines included."""

    def __init__(self, fitted: Any, schema: Schema) -> None:
        self._fitted, self.schema = fitted, schema

    def _inputs(self, x: Array) -> Any:
        if self.schema.form != "table":
            return x.reshape(len(x), -1)
        return as_frame(x, self.schema)

    def outputs(self, x: Array) -> Array:
        fitted, inputs, classes = self._fitted, self._inputs(x), self.schema.answers
        try:
            with warnings.catch_warnings(action="ignore"):
                if not classes:
                    return np.asarray(fitted.predict(inputs), float).reshape(len(x))
                found = self._chances(inputs)
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"The estimator cannot take these rows ({type(error).__name__}). Give just the "
                "columns that it was fitted on, in their order, and no missing value that it "
                "cannot handle."
            ) from None
        # A shadow may have met no row of a rare class. A forest's 0 stands for under one vote.
        chances = np.zeros((len(x), len(classes)))
        chances[:, [classes.index(name) for name in fitted.classes_.tolist()]] = found
        return np.asarray(np.log(np.where(chances > 0, chances, 1e-3 if _votes(found) else _TINY)))

    def _chances(self, inputs: Any) -> Array:
        fitted = self._fitted
        if hasattr(fitted, "predict_proba"):
            return np.asarray(fitted.predict_proba(inputs))
        if not hasattr(fitted, "decision_function"):
            return np.asarray(fitted.predict(inputs)[:, None] == fitted.classes_, float)
        scores = fitted.decision_function(inputs)
        both = np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores
        return np.asarray(special.softmax(both, axis=1))

    def shadow(self, rows: Examples, seed: int, loss: float) -> Target:
        from sklearn.base import clone

        made, classes = clone(self._fitted), np.array(self.schema.answers)
        made.set_params(**{n: seed for n in made.get_params() if n.endswith("random_state")})
        with warnings.catch_warnings(action="ignore"):
            made.fit(self._inputs(rows.x), classes[rows.y] if len(classes) else rows.y)
        return Estimator(made, self.schema)


def _votes(chances: Array) -> bool:
    return bool(chances[chances > 0].min(initial=1) > 1e-4)
