"""Verifies and traces the published schemes: from a file, a function, an endpoint or answers."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from silomark import keystream
from silomark.data.cells import meaning
from silomark.data.decoding import as_frame
from silomark.data.schema import Array, Schema
from silomark.data.sources import encode
from silomark.data.table_files import read_table
from silomark.errors import DataError, ModelError, OwnerKeyError
from silomark.files import StrPath, csv_text, refuse_existing, write_atomic
from silomark.jobs.endpoints import Endpoint
from silomark.jobs.predictor import Predictor, open_data
from silomark.jobs.scanning import card_of as stored_card
from silomark.models.building import Builder
from silomark.models.forms import open_model, unwrapped
from silomark.models.weights import to_state_dict
from silomark.schemes import embedding
from silomark.schemes.base import Access, Reading
from silomark.schemes.triggers import Triggers
from silomark.schemes.verdicts import score_of, verdict_of
from silomark.study.settings import DataSettings
from silomark.training.bench import Bench, Examples
from silomark.training.card import ModelCard
from silomark.watermark import chance
from silomark.watermark.key import OwnerKey
from silomark.watermark.key_file import as_key
from silomark.watermark.tracing import Evidence
from silomark.watermark.verdict import Verdict


@dataclass(frozen=True)
class Answers:
    """A table whose column `prediction` answers exported queries, in their order."""

    path: StrPath


def _classes(answers: Any, schema: Schema, count: int) -> Array:
    """From labels, or from a score for each class."""
    try:
        found = np.asarray(answers.detach() if hasattr(answers, "detach") else answers, object)
        if found.shape == (count, len(schema.answers)):
            return np.asarray(found.astype(float).argmax(axis=1))
        known = {meaning(label): place for place, label in enumerate(schema.answers)}
        places = np.array([known.get(meaning(one), -1) for one in found.reshape(count)])
    except (ValueError, TypeError):
        raise ModelError(
            f"Each of the {count} queries needs a label, or a score a class."
        ) from None
    if 2 * np.sum(places < 0) > count:
        labels = ", ".join(map(str, schema.answers[:10]))
        raise ModelError(
            f"Cannot tell: most answers are not among the labels ({labels}). Map them."
        )
    return places


class Examination:
    """One suspect, and one key's marks in it."""

    def __init__(
        self,
        model: Any,
        key: OwnerKey,
        reference: Any = None,
        data: Any = None,
        builder: str | Builder | None = None,
        send_samples: bool = False,
    ) -> None:
        self._model, self._key, self._builder, self._data = model, key, builder, data
        self._card = embedding.card_of(key)
        is_weights = isinstance(model, str | os.PathLike | Mapping | nn.Module)
        self.stored = open_model(model) if is_weights else None
        own = self.stored and stored_card(self.stored)
        self._own = own if own and own.inputs.shape == self._card.inputs.shape else None
        copy = stored_card(open_model(reference)) if reference is not None else None
        self._scaling = next(
            (c.scaling for c in (self._card, copy, self._own) if c and c.scaling), None
        )
        if self._scaling is None and self._card.inputs.form != "dataset":
            raise OwnerKeyError(
                "A study's triggers need its scaling. Give any copy as --reference."
            )
        self.scheme = embedding.opened(key, self._scaling)
        leaves = model is None or isinstance(model, Endpoint)
        if leaves and not send_samples and self._has_real_images():
            raise OwnerKeyError(
                "These triggers are made from real training images, which whoever answers would "
                "see. Allow that with --send-samples."
            )

    def _has_real_images(self) -> bool:
        return "samples" in self.scheme.kept and len(self._card.inputs.shape) == 3

    def _bench(self) -> Bench:
        assert self.stored is not None
        card: ModelCard = self._own or self._card
        scaling, weights = card.scaling or self._scaling, self.stored.weights
        nothing = Examples(np.empty(0), np.empty(0))
        if isinstance(self._model, nn.Module):
            return Bench(self._model, self._card.inputs, scaling, nothing, nothing).copy()
        model, given = (
            Predictor(card, self._builder).model,
            {unwrapped(n): a for n, a in weights.items()},
        )
        own = model.state_dict()
        if any(
            np.shape(given.get(unwrapped(name), [])) != tensor.shape for name, tensor in own.items()
        ):
            raise ModelError(
                "Cannot tell: the file's tensors do not fit the model, and a file is never run. "
                "Give its --builder, or serve it and verify by queries."
            )
        model.load_state_dict(to_state_dict({name: given[unwrapped(name)] for name in own}))
        return Bench(model, self._card.inputs, scaling, nothing, nothing)

    def schemes(self, recipients: Sequence[str]) -> list[Triggers]:
        found = [self.scheme, *(embedding.opened(self._key, None, name) for name in recipients)]
        if not (triggers := [scheme for scheme in found if isinstance(scheme, Triggers)]):
            raise ModelError("This mark lies in the weights, so it needs the model's file.")
        return triggers

    def questions(self, schemes: Sequence[Triggers]) -> tuple[Array, Array]:
        """Triggers shuffled among as many ordinary queries, and the order that undoes it."""
        x, schema = np.concatenate([scheme.probe().x for scheme in schemes]), self._card.inputs
        if self._data is not None:
            ordinary = encode(open_data(self._data, schema.data), schema, labelled=False).x
        elif "ordinary" in self.scheme.kept:
            ordinary = self.scheme.kept["ordinary"]
        else:
            ordinary = self.scheme.space.abstract(self.scheme.seed("ordinary"), len(x))
        x = np.concatenate([x, ordinary[np.arange(len(x)) % len(ordinary)]])
        order = keystream.uniforms(self.scheme.seed("order"), (len(x),)).argsort(kind="stable")
        return x[order], order.argsort()

    def readings(self, recipients: Sequence[str] = ()) -> list[Reading]:
        """The owner's mark, and then each recipient's."""
        model, schema = self._model, self._card.inputs
        if self.stored is not None and not self.scheme.by_queries:
            bench = cache(self._bench)
            return [
                self.scheme.read(Access(lambda x: bench().answers(x), self.stored.weights, bench))
            ]
        if isinstance(model, Answers):
            table = read_table(Path(model.path), DataSettings(label="prediction"))
            given = table.labels().cells.to_numpy(object)
            # Recipients may have been added since the export.
            count, rest = divmod(len(given), 2 * len(self.schemes([])[0].probe().x))
            if rest or not 0 < count <= 1 + len(self._key.recipients):
                raise DataError(f"{model.path} must answer each exported query once, in order.")
            recipients = [recipient.name for recipient in self._key.recipients[: count - 1]]
        schemes = self.schemes(recipients)
        x, order = self.questions(schemes)
        if self.stored is not None:
            answers = self._bench().answers(x)
        else:
            inputs = as_frame(x, schema) if schema.form == "table" else x
            answers = _classes(
                given if isinstance(model, Answers) else model(inputs), schema, len(x)
            )
        parts = np.split(answers[order][: len(x) // 2], len(schemes))
        return [scheme.reading(part) for scheme, part in zip(schemes, parts, strict=True)]

    def verdict(self) -> Verdict:
        name = self._key.kit.scheme if self._key.kit else ""
        return verdict_of(self.readings()[0], self._key, name, by_queries=self.scheme.by_queries)

    def accused(self) -> list[Evidence]:
        names, found = [recipient.name for recipient in self._key.recipients], []
        for name, reading in zip(names, self.readings(names)[1:], strict=False):
            if chance.is_proof(log10_p := chance.bonferroni(reading.log10_p, len(names))):
                view = "answers to queries"
                found.append(
                    Evidence(name, chance.p_value(log10_p), log10_p, score_of(log10_p), view, None)
                )
        return sorted(found, key=lambda evidence: evidence.log10_p)


def export_queries(
    key: OwnerKey | StrPath,
    out: StrPath,
    *,
    data: Any = None,
    reference: Any = None,
    send_samples: bool = False,
    passphrase: str | None = None,
    force: bool = False,
) -> int:
    """Write the queries for `verify` and `trace`, as CSV for a table and else `.npz`."""
    refuse_existing(Path(out), force=force)
    opened = as_key(key, passphrase)
    exam = Examination(None, opened, reference=reference, data=data, send_samples=send_samples)
    x, _ = exam.questions(exam.schemes([one.name for one in opened.recipients if not one.copies]))
    if exam.scheme.schema.form == "table":
        frame = as_frame(x, exam.scheme.schema)
        content = csv_text([frame.columns, *frame.fillna("").itertuples(index=False)]).encode()
    else:
        np.savez_compressed(packed := io.BytesIO(), x=x)
        content = packed.getvalue()
    write_atomic(Path(out), content, private=True)
    return len(x)
