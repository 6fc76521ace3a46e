"""`predict` and `evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import silomark
from silomark.cli.options import Builder, Decimal, Encoding, Json, Model
from silomark.cli.output import show
from silomark.files import csv_text

Data = Annotated[
    Path, Argument(help="A table, an .npz or IDX file, an image, or a folder of them.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]


def predict(
    model: Model,
    data: Data,
    builder: Builder = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Use a trained model. Prints CSV: the row, the prediction, and each class's probability."""
    found = silomark.predict(
        model, data, builder=builder, encoding=encoding, decimal=decimal, device=device
    )
    chances = None if found.probabilities is None else found.probabilities.round(6)
    if as_json:
        listed = None if chances is None else chances.tolist()
        show(vars(found) | {"probabilities": listed}, [], as_json=True)
        return
    header = ["row", "prediction", *(f"probability_{name}" for name in found.classes)]
    columns = found.rows, found.predictions, *([] if chances is None else chances.T.tolist())
    print(csv_text([header, *zip(*columns, strict=True)]), end="")


def evaluate(
    model: Model,
    data: Data,
    by: Annotated[list[str] | None, Option(help="Also score this column's subgroups.")] = None,
    builder: Builder = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Score a trained model on labelled data."""
    from silomark.report.wording import scores

    found = silomark.evaluate(
        model, data, by=by, builder=builder, encoding=encoding, decimal=decimal, device=device
    )
    groups = {"All": found} | {
        f"{column} = {value}": metrics
        for column, values in found.subgroups.items()
        for value, metrics in values.items()
    }
    titles, width = list(scores(found)), max(map(len, groups))
    table = [["", "Rows", *titles]] + [
        [name, f"{metrics.rows:,}", *(scores(metrics).get(title, "-") for title in titles)]
        for name, metrics in groups.items()
    ]
    widths = [max(9, len(title)) for title in table[0][1:]]
    lines = [
        "  ".join([name.ljust(width), *map(str.rjust, cells, widths)]) for name, *cells in table
    ]
    show(found.model_dump(mode="json"), lines, as_json=as_json)
