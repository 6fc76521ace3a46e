"""Turns a study and its data into all that a run needs, refusing what cannot work."""

import copy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from silomark.aggregation.exact import Integers
from silomark.data.scaling import MOMENT_BITS, Scaling
from silomark.data.schema import Schema
from silomark.data.sites import read_sites
from silomark.errors import ModelError, StudyError
from silomark.federation.plan import Plan
from silomark.files import StrPath
from silomark.identity import Roster
from silomark.models.building import (
    freeze,
    is_frozen_norm,
    load_start,
    make_private,
    starting_model,
    travelling,
)
from silomark.models.layout import Layout
from silomark.models.weights import Weights, read_model
from silomark.privacy.histograms import BINS, PrivateScaling
from silomark.study.loading import load_study
from silomark.study.settings import (
    BUILT_IN_MODELS,
    PrivacySettings,
    Study,
    WatermarkSettings,
    default_kind,
)
from silomark.training.card import ModelCard
from silomark.training.holdings import DatasetHolding, Holding, RowHolding, collate, dataset_length
from silomark.training.learner import Learner, stated_class_weights, statistics_count
from silomark.training.loop import choose_device
from silomark.training.metrics import TALLY_BITS
from silomark.watermark.key import OwnerKey
from silomark.watermark.keygen import (
    MIN_WEIGHTS,
    MIN_WEIGHTS_TO_TRACE,
    new_key,
    projection_tensor,
    refuse_untraceable,
)
from silomark.watermark.kit import STUDY_TRIGGERS, Kit

if TYPE_CHECKING:
    from silomark.privacy.learner import PrivateLearner


@dataclass(repr=False)
class Prepared:
    study: Study
    schema: Schema
    holdings: dict[str, Holding]
    model: nn.Module
    """In full precision, whatever the types in `start`."""
    kind: str | None
    start: Weights
    layout: Layout
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def card(self, scaling: Scaling | None = None) -> ModelCard:
        return ModelCard.of(self.kind, self.study, self.schema, scaling)

    def learner(self, site: str) -> Learner:
        return Learner(site, self.study, self.model, self.holdings[site])

    def private_learner(self, site: str, privacy: PrivacySettings) -> "PrivateLearner":
        from silomark.privacy.learner import PrivateLearner  # Opacus is slow to import.

        return PrivateLearner(site, self.study, self.model, self.holdings[site], privacy)

    def new_key(self) -> OwnerKey | None:
        study = self.study
        if not study.watermark.enabled:
            return None
        matrices = self.layout.matrices
        key = new_key(
            self.start, matrices, study.watermark, owner=study.owner, study=study.digest()
        )
        return self._with_triggers(key) if study.watermark.triggers else key

    def _with_triggers(self, key: OwnerKey) -> OwnerKey:
        kit = Kit.of("adi", STUDY_TRIGGERS, self.card().model_dump_json(), {})
        return key.model_copy(update={"kit": kit})

    def local_key(self, site: str) -> OwnerKey:
        """For a site's own triggers."""
        key = new_key(self.start, self.layout.matrices, WatermarkSettings(), owner=site)
        return self._with_triggers(key.model_copy(update={"method": "adi"}))

    def plan(self, roster: Roster | None = None) -> Plan:
        """Without a roster, only good for its sizes."""
        roster = roster or Roster(terms="", members={})
        mark, layout = self.study.watermark, self.layout
        if mark.enabled and mark.method == "projection":
            sizes = {name: self.start[name].size for name in layout.matrices}
            layout = layout.projecting(projection_tensor(sizes, mark.projection))
        count, bits = statistics_count(self.schema, self.study.training), MOMENT_BITS
        if privacy := self.study.privacy:
            columns = len(PrivateScaling(self.schema, privacy.bounds).unknown)
            count, bits = columns and 1 + columns * BINS, TALLY_BITS
        statistics = Integers(count, bits) if count else None
        return Plan(self.study, roster, layout, statistics, len(self.schema.answers))


def prepare_study(study: Study | StrPath) -> Prepared:
    if not isinstance(study, Study):
        folder, study = str(Path(study).resolve().parent), load_study(study)
        if study.model.kind not in (None, *BUILT_IN_MODELS) and folder not in sys.path:
            sys.path.append(folder)  # A builder may lie beside the study file.
    agreement, rows = read_sites(study)
    schema, warnings = agreement.schema, []
    if schema.form == "table" and study.data.features is None:
        from silomark.data.leaks import leaking_columns  # scikit-learn is slow to import.

        warnings = [
            f"Column '{name}' gives the label away. Unless it is known before the label is, add "
            "it to 'ignore' under [data]."
            for name in leaking_columns(list(rows.values()), schema)
        ]
    holdings: dict[str, Holding] = {
        site: RowHolding(site, rows.pop(site), schema, study.seed) for site in study.sites
    }
    prepared = prepare_built(study, schema, holdings)
    prepared.notes += [f"Left out '{name}': {why}." for name, why in agreement.left_out.items()]
    prepared.notes += agreement.notes
    prepared.warnings += warnings
    return prepared


def prepare_built(study: Study, schema: Schema, holdings: dict[str, Holding]) -> Prepared:
    """Build the study's model. `holdings` has the sites on this machine, which may be none."""
    kind = study.model.kind or default_kind(schema.shape)
    if kind != "mlp" and "hidden" in study.model.model_fields_set:
        raise StudyError(f"'hidden' is for kind = \"mlp\", and the model is {kind}. Remove it.")
    model = starting_model(study.model, schema.shape, schema.outputs, study.seed)
    return _prepare(study, schema, holdings, model, kind, torch.zeros(2, *schema.shape))


def prepare_module(
    study: Study, model: nn.Module, datasets: Mapping[str, Dataset[Any]]
) -> Prepared:
    """The caller's module is copied, and never changed."""
    usable = {"data": {"task", "test_share"}, "model": {"weights", "frozen"}}
    for section, names in usable.items():
        if unusable := sorted(getattr(study, section).model_fields_set - names):
            raise StudyError(f"{section}.{unusable[0]} is for files and built models. Remove it.")
    model = copy.deepcopy(model).cpu()
    site, dataset = next(iter(datasets.items()))
    x, y = collate(site, dataset, np.arange(min(2, dataset_length(site, dataset))))
    width = output_width(model, x)
    task = study.data.task or ("regression" if y.is_floating_point() else "classification")
    if study.data.task is None and y.is_floating_point() and (y == y.round()).all():
        raise StudyError(
            "The labels are whole numbers stored as floats. Say which task is meant: "
            'settings={"data": {"task": "classification"}}, or "regression".'
        )
    classes = tuple(range(max(2, width))) if task == "classification" else None
    data = study.data.model_copy(update={"task": task, "classes": classes})
    schema = Schema(form="dataset", shape=tuple(x.shape[1:]), data=data)
    holdings: dict[str, Holding] = {
        site: DatasetHolding(site, dataset, schema, study.seed)
        for site, dataset in datasets.items()
    }
    return _prepare(study, schema, holdings, model, None, x)


def _prepare(
    study: Study,
    schema: Schema,
    holdings: dict[str, Holding],
    model: nn.Module,
    kind: str | None,
    example: torch.Tensor,
) -> Prepared:
    choose_device(study.training.device)
    stated_class_weights(schema, study.training)
    has_triggers = study.watermark.triggers or study.watermark.site_triggers
    if has_triggers and not (schema.answers and len(schema.shape) in (1, 3)):
        raise StudyError("Triggers need a classifier of tables or images. Remove them.")
    width = output_width(model, example)
    if width != schema.outputs and (width, schema.outputs) != (1, 2):
        raise ModelError(
            f"The model has {width} outputs, and the data needs {schema.outputs}. "
            "Let the builder take an 'outputs' argument, or change its last layer."
        )
    fresh = load_start(model, study.model.weights) if study.model.weights else []
    frozen = freeze(model, study.model.frozen)
    if study.privacy:
        frozen |= make_private(model)
        PrivateScaling(schema, study.privacy.bounds)  # Refuses bounds that fit no column.
    start = {name: array.copy() for name, array in read_model(model)[0].items()}
    layout = travelling(_in_full_precision(model), frozen)
    layout = replace(layout, weight_limit=study.aggregation.weight_limit)
    layout.check(start)
    notes = [f"{' and '.join(fresh)} start afresh."] if fresh else []
    if study.privacy and study.privacy.level == "record":
        from silomark.privacy.sgd import try_out

        try_out(model, schema, example)
    if study.privacy and any(map(is_frozen_norm, model.modules())):
        notes.append("Under privacy, BatchNorm keeps its starting statistics.")
    if study.watermark.enabled and study.watermark.fingerprints:
        study = _fitted_to_size(study, sum(start[name].size for name in layout.matrices), notes)
    return Prepared(study, schema, holdings, model, kind, start, layout, notes)


def _fitted_to_size(study: Study, weights: int, notes: list[str]) -> Study:
    """Refuse fingerprints that could not be traced, unless the study is the paper's own."""
    mark = study.watermark
    as_in_paper = mark.method == "projection" and "fingerprints" not in mark.model_fields_set
    if as_in_paper and weights < MIN_WEIGHTS_TO_TRACE:
        notes.append("The model is too small for fingerprints, so a leak cannot be traced.")
        untraced = mark.model_copy(update={"fingerprints": False})
        return study.model_copy(update={"watermark": untraced})
    if mark.method == "projection" or weights >= MIN_WEIGHTS:  # Else the mark's own limit speaks.
        refuse_untraceable(weights, "set fingerprints = false under [watermark]")
    return study


def _in_full_precision(model: nn.Module) -> nn.Module:
    """Half precision would round small updates away, so it is restored only in the saved copy."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
    return model


def output_width(model: nn.Module, x: torch.Tensor) -> int:
    like = next(model.parameters(), None)
    if like is None:
        raise ModelError("The model has no parameters, so there is nothing to train.")
    try:
        with torch.no_grad():
            outputs = model.eval()(x.to(like.dtype) if x.is_floating_point() else x)
        return int(outputs.reshape(len(x), -1).shape[1])
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise ModelError(
            f"The model must turn a batch of rows of shape {tuple(x.shape[1:])} into one tensor, "
            f"and failed: {error}"
        ) from error
