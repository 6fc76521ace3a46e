"""Every setting of a study, with its default and its meaning."""

import hashlib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from silomark.errors import StudyError

MAX_SITES = 1000
MAX_ROUNDS = 2000
MAX_CLASSES = 10_000
MAX_WEIGHT = 1000.0
DEFAULT_DELTA = 1e-5
BUILT_IN_MODELS = ("linear", "mlp", "cnn", "resnet18")

Task = Literal["classification", "regression"]
Mode = Literal["masked", "shares", "ckks", "plain"]
Method = Literal["additive", "projection"]


def default_kind(shape: Sequence[int]) -> str:
    return "cnn" if len(shape) == 3 else "mlp"


def _fold(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _site_name(name: str) -> str:
    # A site's name becomes a folder's name.
    if not re.fullmatch(r"\w(?:[\w .'()&+-]{0,62}[\w)])?", name):
        raise ValueError(
            "use up to 64 letters, digits, spaces, dots, hyphens or underscores in a site's name"
        )
    return name


AnyCase = BeforeValidator(_fold)
OneOrMany = BeforeValidator(_as_list)
Cell = bool | int | float | str
Cells = Annotated[tuple[Cell, ...], OneOrMany]
Names = Annotated[tuple[str, ...], OneOrMany]
Width = Annotated[int, Field(ge=1, le=65_536)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), AnyCase]
SiteName = Annotated[str, AfterValidator(_site_name)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


def subsection(field: FieldInfo) -> type[Section] | None:
    kinds = (field.annotation, *get_args(field.annotation))
    classes = (kind for kind in kinds if isinstance(kind, type(Section)))
    return next((kind for kind in classes if issubclass(kind, Section)), None)


class DataSettings(Section):
    label: str | None = None
    """The column to predict. Required for tables."""
    task: Annotated[Task | None, AnyCase] = None
    """`classification` or `regression`. Found from the labels when left out."""
    classes: Cells | None = Field(default=None, max_length=MAX_CLASSES)
    """The label's values, in order. Found from the data when left out."""
    positive: Cells | None = None
    """Label values that count as positive. The model then answers 1 for these and 0 for others."""
    columns: Names | None = None
    """Column names, in order, for files without a header."""
    features: dict[str, Literal["number"] | tuple[Cell, ...]] | None = None
    """Each input column, as `"number"` or a list of categories. Left out: found as by `init`."""
    ignore: Names = ()
    """Columns to leave out."""
    patient_id: str | None = None
    """A column that names the patient. One patient's rows stay on one side of every split."""
    missing: Cells = ()
    """Codes that mean missing in every column, besides blanks, `?`, `NA`, `N/A` and `NULL`."""
    missing_in: dict[str, Cells] = {}
    """Codes that mean missing in one column, such as `{ chol = [0] }`."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Needed only where numbers such as 1,234 could be read two ways."""
    encoding: str = "utf-8-sig"
    """The encoding of text tables, such as `cp1252` or `utf-16`. The default reads UTF-8."""
    image_size: Annotated[tuple[Width, ...], OneOrMany] | None = Field(
        default=None, min_length=1, max_length=2
    )
    """The side, or the height and width, that image files are resized to."""
    test_share: float = Field(default=0.2, gt=0, lt=1)
    """The share of each site's rows that is held out for testing."""


class ModelSettings(Section):
    kind: str | None = None
    """`linear`, `mlp` (the default), `cnn` (the default for images), `resnet18`, or your own
    `package.module:function`."""
    hidden: Annotated[tuple[Width, ...], OneOrMany] = Field(default=(128, 128), max_length=64)
    """The widths of an `mlp`'s hidden layers."""
    weights: Path | None = None
    """A file of starting weights. A last layer of another shape starts afresh."""
    frozen: Names = ()
    """Layers or tensors that neither train nor travel, by name or by a pattern like `layer*`."""

    @field_validator("kind")
    @classmethod
    def _known_kind(cls, kind: str | None) -> str | None:
        if kind is None or re.fullmatch(r"[\w.]+:\w+", kind):
            return kind
        if _fold(kind) not in BUILT_IN_MODELS:
            raise ValueError(f"use {', '.join(BUILT_IN_MODELS)} or 'package.module:function'")
        return str(_fold(kind))


class TrainingSettings(Section):
    rounds: int = Field(default=20, ge=1, le=MAX_ROUNDS)
    """How many times the sites' models are averaged."""
    local_epochs: int = Field(default=1, ge=1, le=10_000)
    """Passes over its rows that a site makes in a round."""
    fraction: float = Field(default=1.0, gt=0, le=1)
    """The share of sites drawn each round, raised to `min_sites` where that is more."""
    batch_size: int | None = Field(default=None, ge=1)
    """Rows a step. Left out: 32, but fewer at small sites and up to 256 at large ones."""
    optimizer: Annotated[Literal["sgd", "adam"], AnyCase] = "sgd"
    """`sgd` or `adam`. It starts afresh each round."""
    learning_rate: float | None = Field(default=None, gt=0)
    """The first round's rate. Left out: 0.05 for `sgd` and 0.001 for `adam`."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """The momentum of `sgd`, or the first beta of `adam`."""
    schedule: Annotated[Literal["constant", "cosine", "exponential"], AnyCase] = "cosine"
    """How the rate falls over the rounds: `constant`, `cosine` or `exponential` (3% a round)."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decay of the weight matrices, applied once to each upload so that the mark can make it up."""
    class_weights: (
        Annotated[Literal["none", "balanced"], AnyCase] | dict[str, Annotated[float, Field(gt=0)]]
    ) = "none"
    """`none`, `balanced` (from pooled counts), or a weight for each class that needs one."""
    proximal: float = Field(default=0.0, ge=0)
    """FedProx's mu, which keeps uneven sites near the shared model."""
    max_gradient_norm: float = Field(default=5.0, gt=0)
    """Longer gradients are shortened to this, so that one outlier cannot derail a round."""
    compare_alone: bool = True
    """Whether each site also trains alone, for its own page. This doubles the training time."""
    device: Device = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    workers: int | None = Field(default=None, ge=1, le=MAX_SITES)
    """Processes that share the sites. Left out: one a core, or none for a job of a few seconds."""

    def rate(self, round_number: int) -> float:
        """The learning rate of a round, counted from 1."""
        first = self.learning_rate or {"sgd": 0.05, "adam": 0.001}[self.optimizer]
        done = round_number - 1
        if self.schedule == "cosine":
            return first * (1 + math.cos(math.pi * done / self.rounds)) / 2
        return first * 0.97**done if self.schedule == "exponential" else first

    def batches(self, rows: int) -> int:
        """Steps in one pass over `rows` rows."""
        if self.batch_size:
            return math.ceil(rows / self.batch_size)
        # With only a step or two a round, a small table would never be learnt.
        return max(math.ceil(rows / min(256, max(32, rows // 256))), min(6, rows // 4))

    def shrinkage(self, round_number: int, rows: int) -> float:
        """What weight decay leaves of a weight after a round at a site with `rows` rows."""
        step = self.rate(round_number)
        if self.optimizer == "sgd":
            step /= 1 - self.momentum
        return math.exp(-step * self.weight_decay * self.local_epochs * self.batches(rows))


class AggregationSettings(Section):
    mode: Annotated[Mode, AnyCase] = "masked"
    """`masked`, `shares` or `ckks`, which all hide the uploads, or `plain`, which does not. Left
    out with the `projection` method: `ckks`."""
    min_sites: int = Field(default=3, ge=1)
    """The fewest sites in a sum. With two, each can work out the other's update."""
    threshold: int | None = Field(default=None, ge=1)
    """For `masked` and `shares`, how many sites it takes to reveal a sum: always a majority, and
    at least `min_sites`. Left out: over two thirds of those asked."""
    weight_limit: float = Field(default=MAX_WEIGHT, ge=1, le=MAX_WEIGHT)
    """A site refuses to send a larger weight. `masked` and `shares` round to a billionth of it."""

    def threshold_among(self, sites: int) -> int:
        wanted = self.threshold or 2 * sites // 3 + 1
        return max(self.min_sites, sites // 2 + 1, min(wanted, sites))


class ProjectionSettings(Section):
    tensor: str | None = None
    """The tensor that carries the mark. Left out: the one nearest to 144 weights a bit."""
    bits: int = Field(default=256, ge=16, le=1024)
    """The length of the mark. The tensor needs 16 weights a bit."""
    steps: int = Field(default=2, ge=0, le=10_000)
    """Re-embedding steps each round. Under encryption any number costs the same."""
    learning_rate: float = Field(default=3.0, gt=0, le=5)
    """The size of a step, in the units of docs/watermark.md."""
    l2: float = Field(default=1e-4, ge=0, le=0.01)
    """The weight of the L2 term."""
    loss: Annotated[Literal["polynomial", "relu"], AnyCase] = "polynomial"
    """`polynomial`, or the exact `relu` hinge, which needs mode `plain`."""
    threshold: float = Field(default=0.98, ge=0.95, le=1)
    """The share of matching bits that counts as marked."""


class WatermarkSettings(Section):
    enabled: bool = True
    """Whether the coordinator marks the model."""
    method: Annotated[Method, AnyCase] = "additive"
    """`additive` or `projection`."""
    strength: float = Field(default=1.0, gt=0, le=10)
    """A multiplier on the mark's default size."""
    fingerprints: bool = True
    """Whether each site's copy differs, so that a leak can be traced. Needs 5,000 weights."""
    triggers: bool = False
    """Whether the sites also train in a trigger set, which the coordinator and every site know."""
    site_triggers: bool = False
    """Whether each site marks its local model with triggers that only it knows."""
    projection: ProjectionSettings = ProjectionSettings()

    @model_validator(mode="after")
    def _projection_is_used(self) -> Self:
        if self.method != "projection" and self.projection != ProjectionSettings():
            raise StudyError("The projection's settings need the method 'projection'. Choose it.")
        if self.triggers and not self.enabled:
            raise StudyError("'triggers' come from the owner key. Set enabled = true.")
        return self


class PrivacySettings(Section):
    level: Annotated[Literal["record", "site"], AnyCase] = "record"
    """`record` protects each row, or each patient if `patient_id` is set. `site` protects each
    whole site, and needs hundreds of them."""
    epsilon: float = Field(ge=0.01, le=1000)
    """The bound on all that a site releases in this study. Smaller is more private."""
    delta: float = Field(default=DEFAULT_DELTA, ge=1e-12, le=0.1)
    """The chance that the bound fails. Keep it well below 1 over the number of rows."""
    clip: float | None = Field(default=None, gt=0)
    """The longest gradient of a row, or update of a site. Left out: what the noise allows."""
    bounds: dict[str, tuple[float, float]] = {}
    """Known ranges, such as `{ age = [20, 90] }`, or `x` for arrays. They scale their columns at
    no cost in privacy."""
    colluders: int = Field(default=0, ge=0)
    """At level `site`, how many sites may pool what they know with the coordinator."""
    dropouts: int | None = Field(default=None, ge=0)
    """At level `site`, how many of a round's sites may be missing. Left out: a tenth."""
    ledgers: Path | None = None
    """A folder for the sites' ledgers. Left out: each lies beside its site's data."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.level != "site" and (self.colluders or self.dropouts is not None):
            raise StudyError("'colluders' and 'dropouts' are for level = \"site\". Remove them.")
        if backwards := [name for name, (low, high) in self.bounds.items() if low >= high]:
            raise StudyError(f"bounds: give '{backwards[0]}' as [low, high], with low below high.")
        return self


class GuardSettings(Section):
    enabled: bool = True
    """Whether each site restrains what its training code puts into an update."""
    bits: int = Field(default=9, ge=2, le=24)
    """Each tensor's change is rounded to this many bits below its typical size."""
    max_change: float = Field(default=2.0, gt=0)
    """The longest change in a round, as a multiple of the received model's length."""
    max_bytes: int | None = Field(default=None, ge=1)
    """The longest message that a site sends. Left out: a little over what the model needs."""
    sanitize: Annotated[Literal["none", "low-bits", "signs"], AnyCase] = "none"
    """A defence to run on each update as well: `low-bits` or `signs`."""


class Study(Section):
    """A checked study. Its paths are absolute once it has been loaded."""

    owner: str = Field(min_length=1, max_length=200)
    """Who the watermark names."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the data splits and training. It never touches keys or noise."""
    sites: dict[SiteName, Path] = Field(min_length=1, max_length=MAX_SITES)
    """Each site's name and its data, relative to the study file."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    aggregation: AggregationSettings = AggregationSettings()
    watermark: WatermarkSettings = WatermarkSettings()
    privacy: PrivacySettings | None = None
    guard: GuardSettings = GuardSettings()

    @model_validator(mode="after")
    def _mode_suits_the_mark(self) -> Self:
        aggregation, is_shared = self.aggregation, self.aggregation.mode in ("masked", "shares")
        if is_shared and self.watermark.enabled and self.watermark.method == "projection":
            if "mode" in aggregation.model_fields_set:
                raise StudyError(
                    f'The projection mark multiplies the model, which mode "{aggregation.mode}" '
                    'cannot do. Use mode = "ckks" under [aggregation], or the additive method.'
                )
            # Frozen against its users, and not yet handed to any.
            self.__dict__["aggregation"] = aggregation.model_copy(update={"mode": "ckks"})
            is_shared = False
        if aggregation.threshold is not None and not is_shared:
            raise StudyError('\'threshold\' is for the modes "masked" and "shares". Remove it.')
        if (aggregation.threshold or 0) > self.sites_per_round:
            raise StudyError(
                f"'threshold' is above the {self.sites_per_round} sites in a round. Lower it."
            )
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        sites, fewest = len(self.sites), self.aggregation.min_sites
        if len({name.casefold() for name in self.sites}) < sites:
            raise StudyError("Two sites' names differ only in letter case. Rename one.")
        if sites < fewest:
            raise StudyError(
                f"The study has {sites} site(s), and a sum needs {fewest} to hide each one's "
                f"update. Add sites, or accept that with min_sites = {sites} under [aggregation] "
                f"(init --min-sites {sites})."
            )
        if self.watermark.projection.loss == "relu" and self.aggregation.mode != "plain":
            raise StudyError(
                'The "relu" loss cannot run on ciphertext. Use loss = "polynomial", '
                'or mode = "plain" under [aggregation].'
            )
        return self

    @model_validator(mode="after")
    def _privacy_is_possible(self) -> Self:
        privacy, mode = self.privacy, self.aggregation.mode
        if privacy and self.training.class_weights == "balanced":
            raise StudyError("Balancing would release each class's size. State class_weights.")
        if privacy is None or privacy.level != "site":
            return self
        if mode == "plain" or (mode == "ckks" and privacy.colluders):
            raise StudyError(
                f'At level "site" each site adds only a part of the noise, and mode "{mode}" would '
                'show the parts one by one. Use mode = "masked" under [aggregation].'
            )
        if self.honest_sites < 1:
            raise StudyError("No site would be left to add noise. Lower colluders or dropouts.")
        if self.training.weight_decay:
            raise StudyError('weight_decay would escape the clipping at level "site". Remove it.')
        return self

    @property
    def summing(self) -> AggregationSettings:
        """The rules for a sum. Noise that is split among sites needs nearly all of them."""
        if self.privacy is None or self.privacy.level != "site":
            return self.aggregation
        drawn, stated = self.sites_per_round, self.privacy.dropouts
        fewest = max(
            self.aggregation.min_sites, drawn - (drawn // 10 if stated is None else stated)
        )
        return self.aggregation.model_copy(update={"min_sites": fewest})

    @property
    def honest_sites(self) -> int:
        """Whose noise can be counted on. Any one site knows its own, and sees the model."""
        return self.summing.min_sites - max(1, self.privacy.colluders if self.privacy else 0)

    @property
    def sites_per_round(self) -> int:
        return max(self.aggregation.min_sites, round(self.training.fraction * len(self.sites)))

    def starting_from(self, weights: Path) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update={"weights": weights})})

    def digest(self) -> str:
        """A hash of the settings that all parties share. Who takes part is the roster's affair."""
        local: dict[str, Any] = {
            "sites": True,
            "model": {"weights"},
            "training": {"device", "workers"},
            "privacy": {"ledgers"},
        }
        shared = self.model_dump_json(exclude=local, exclude_defaults=True)
        return hashlib.sha256(shared.encode()).hexdigest()
