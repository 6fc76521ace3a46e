import numpy as np
import pandas as pd
import pytest
from helpers import patients, study, write_sites
from hypothesis import given
from hypothesis import strategies as st

from silomark.data.cells import meaning
from silomark.data.sites import read_sites
from silomark.errors import DataError

FRAME = patients(40)
FRAME.loc[3, "pressure"] = FRAME.loc[5, "smoker"] = np.nan
CLEAN = FRAME.to_csv(index=False)
GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")
# Columns by name, with one indicator for each of current, former and never.
SMOKER = np.where(FRAME.smoker.isna().to_numpy()[:, None], np.nan, pd.get_dummies(FRAME.smoker))
EXPECTED = np.column_stack([FRAME.age, FRAME.cost, FRAME.pressure, SMOKER])


def read(folder, content, name="north.csv", **data):
    """Read `content` as one site's file, beside two clean ones."""
    sites = write_sites(folder, [FRAME] * 3) | {"north": folder / name}
    if callable(content):
        content(sites["north"])
    else:
        sites["north"].write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sites(study(sites, data={"label": "outcome", **data}))[1]["north"]


def assert_clean(rows):
    np.testing.assert_allclose(rows.x, EXPECTED, rtol=1e-12)
    assert rows.y.tolist() == (FRAME.outcome == "well").astype(int).tolist()
    assert {name.lower(): cells for name, cells in rows.missing.items()} == {
        "pressure": 1,
        "smoker": 1,
    }


def with_cell(row, column, value):
    frame = FRAME.astype(object)
    frame.loc[row, column] = value
    return frame.to_csv(index=False)


SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " , "),
    "decimal commas": GERMAN,
    "separator line": "sep=;\n" + GERMAN,
    "titles": 'Outcome\n"Exported, by ward\nand year",,,,\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "note below": CLEAN + "\nSource: the ward's records\n",
    "totals below": CLEAN + "Total,5000,9000,,40\n",
    "capitals": CLEAN.upper(),
    "other order": FRAME[FRAME.columns[::-1]].to_csv(index=False),
    "pandas' index": FRAME.to_csv(),
    "R's row names": FRAME.to_csv(index_label=False),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "thousands": FRAME.assign(cost=FRAME.cost.map("${:,.2f}".format)).to_csv(index=False),
    **{
        f"{code!r} for missing": FRAME.to_csv(index=False, na_rep=code) for code in ("?", "NA", " ")
    },
}


@pytest.mark.parametrize("form", SAVED)
def test_text_table_as_people_save_it(tmp_path, form):
    assert_clean(read(tmp_path, SAVED[form]))


def workbook(path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"notes": ["outcome", "age"]}).to_excel(
            writer, sheet_name="About", index=False
        )
        FRAME.to_excel(writer, sheet_name="Data", index=False, startrow=3, startcol=1)
        writer.sheets["Data"]["A1"] = "Ward 7"


def test_excel_and_parquet(tmp_path):
    assert_clean(read(tmp_path, workbook, "north.xlsx"))
    assert_clean(read(tmp_path, FRAME.to_parquet, "north.parquet"))
    assert_clean(read(tmp_path, FRAME.convert_dtypes().to_parquet, "north.parquet"))


def test_file_without_a_header_beside_files_with_one(tmp_path):
    bare = FRAME.to_csv(index=False, header=False, sep=";", decimal=",")
    assert_clean(read(tmp_path, bare, "north.data", columns=list(FRAME.columns)))


def test_codes_for_missing(tmp_path):
    coded = FRAME.fillna({"pressure": 0, "smoker": "Unknown"}).to_csv(index=False)
    assert_clean(read(tmp_path, coded, missing=["unknown"], missing_in={"Pressure": [0]}))


def test_rows_without_a_label_are_left_out_and_counted(tmp_path):
    rows = read(tmp_path, with_cell(0, "outcome", "?"))
    assert (rows.unlabelled, len(rows.x), rows.names[0]) == (1, 39, 3)


@pytest.mark.parametrize(("mark", "expected"), [(",", 1.234), (".", 1234)])
def test_number_that_reads_two_ways_needs_the_setting(tmp_path, mark, expected):
    doubtful = FRAME.assign(pressure=120, cost="1,234").to_csv(index=False, sep=";")
    with pytest.raises(DataError, match=r"row 2 .*'cost'.*two ways"):
        read(tmp_path, doubtful)
    assert read(tmp_path, doubtful, decimal=mark).x[0, 1] == expected


def test_dots_group_thousands_where_commas_are_decimal(tmp_path):
    assert read(tmp_path, FRAME.assign(cost="1.234").to_csv(sep=";", decimal=",")).x[0, 1] == 1234


def test_remark_in_a_numeric_column_is_located_and_not_quoted(tmp_path):
    with pytest.raises(DataError, match=r"north.csv, row 11, column 'age'.*not a number") as caught:
        read(tmp_path, "Title\n\n" + with_cell(7, "age", "19 but poor collection"))
    assert "poor" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN.splitlines()[0], "no rows"),
        (CLEAN.replace("outcome", "outcomes"), "Did you mean 'outcomes'"),
        (CLEAN.replace("cost", "AGE"), "2 columns named"),
        (CLEAN + "1,2,3,4,never,ill\n", "row 42 has more cells"),
        (CLEAN + CLEAN.split("\n", 1)[1] * 9 + "1,2,3,4,never,ill\n", "row 402 has more cells"),
        (CLEAN + '1,2,3,"never,ill\n', "close each quote"),
        (with_cell(2, "cost", 1e300), "row 4, column 'cost'.*beyond"),
        (with_cell(2, "cost", np.inf), "row 4, column 'cost'.*not a number"),
        (with_cell(2, "outcome", "well`"), "row 4, column 'outcome'.*misspelt"),
        (CLEAN.replace("never", "névé").encode("cp1252"), "encoding"),
        (CLEAN.encode("utf-16"), "encoding"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_fault_is_named(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content)


def test_category_outside_the_agreed_schema_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"row 3, column 'smoker'.*not among"):
        read(
            tmp_path,
            with_cell(1, "smoker", "pipe"),
            features={"smoker": ["never", "former", "current"]},
        )


@pytest.mark.parametrize("name", ["north.xlsx", "north.parquet", "north.npz", "north-idx3-ubyte"])
def test_file_that_is_not_what_its_name_says(tmp_path, name):
    with pytest.raises(DataError, match=name):
        read(tmp_path, b"\x01\x02junk", name)


@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_grouped_numbers_are_read_in_any_convention(cents, marks):
    typed = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert meaning(typed) == meaning(typed, ",") == cents / 100
