"""Tables as spreadsheets save them."""

import csv
import io
import itertools

import numpy as np
import pandas as pd
import pytest

import fdm
from fdm.io.readers import Input, Reading

VALUES = np.random.default_rng(0).integers(-300_000, 300_000, (12, 6)) / 100
NAMES = [f"Température {k}" for k in range(6)]
GERMAN = str.maketrans(",.", ".,")
SPELLINGS = {
    "plain": lambda x: f"{x}",
    "comma": lambda x: f"{x}".translate(GERMAN),
    "grouped": lambda x: f"{x:,.2f}",
    "grouped, comma": lambda x: f"{x:,.2f}".translate(GERMAN),
    "spaces": lambda x: f"{x:,.2f}".replace(",", "\u00a0").replace(".", ","),
    "swiss": lambda x: f"{x:,.2f}".replace(",", "'"),
    "scientific": lambda x: f"{x:.6E}".translate(GERMAN),
    "accounting": lambda x: f"(${-x:,.2f})" if x < 0 else f"${x:,.2f} ",
    "percent": lambda x: f"{100 * x:.1f}%",
}


def save(path, rows, separator=",", encoding="utf-8", before="", **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows(rows)
    path.write_bytes((before + text.getvalue()).encode(encoding))
    return path


def read(path, **options):
    return Input(path, how=Reading(**options)).values()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_numbers_as_they_are_shown(spelling, tmp_path):
    rows = [NAMES, *([*map(SPELLINGS[spelling], row)] for row in VALUES)]
    encodings, quotings = ("utf-8-sig", "utf-16", "cp1252"), (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    for separator, encoding, quoting in itertools.product(",;\t", encodings, quotings):
        path = save(tmp_path / "x.csv", rows, separator, encoding, quoting=quoting)
        np.testing.assert_allclose(read(path), VALUES, rtol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"lineterminator": "\r", "quoting": csv.QUOTE_ALL},
        {"before": "sep=;\n", "separator": ";"},
        {"before": "Survey of 2020,,,,,,,,\n,,,,,,,,\n"},
        {"separator": "|"},
    ],
)
def test_margins_titles_and_columns_of_text(options, tmp_path):
    rows = [["", "Site, as named", *NAMES, "Remark"]]
    rows += [["", f"Site\n{k}", *row, "checked" * (k == 3)] for k, row in enumerate(VALUES)]
    (array,) = Input(save(tmp_path / "x.csv", [*rows, [""] * 9], **options)).open()
    np.testing.assert_array_equal(array[...], VALUES)
    assert "left out Site, as named, Remark" in array.notes[0]


def test_thousands_or_decimals_are_asked_about(tmp_path):
    whole = abs(VALUES).round() + 1000
    path = save(tmp_path / "x.csv", [NAMES, *([f"{x:,.0f}" for x in row] for row in whole)])
    with pytest.raises(fdm.FdmError, match="`decimal`"):
        read(path)
    np.testing.assert_array_equal(read(path, decimal="."), whole)
    np.testing.assert_allclose(read(path, decimal=","), whole / 1000)


@pytest.mark.parametrize(
    ("labels", "names", "remedy"),
    [
        ({"year": 2019, "month": range(1, 13)}, NAMES, "Température 0:Température 5"),
        ({"lat": VALUES[:, 0], "lon": VALUES[:, 1]}, [1, 2, 3, 5, 8, 13], "1:13"),
        ({"Year": [1990, 1991] * 6}, ["Jan", "Feb", "Mar", "Apr", "May", "Jun"], "Jan:Jun"),
        ({"a": 2019, "b": [1, 2, 3] * 4}, None, "3:8"),
    ],
)
def test_columns_of_labels_are_asked_about(labels, names, remedy, tmp_path):
    frame = pd.concat([pd.DataFrame(labels), pd.DataFrame(VALUES, columns=names)], axis=1)
    frame.to_csv(path := tmp_path / "x.csv", index=False, header=bool(names))
    with pytest.raises(fdm.FdmError, match=f"`columns='{remedy}'`"):
        read(path)
    np.testing.assert_array_equal(read(path, columns=remedy), VALUES)
    assert read(path, columns="*").shape == frame.shape


def test_a_word_among_numbers_is_named_with_its_line(tmp_path):
    rows = [NAMES, *VALUES.tolist()]
    rows[5][2] = "1,5"
    with pytest.raises(fdm.FdmError, match="both commas and points"):
        read(save(tmp_path / "x.csv", rows))
    rows[5][2] = "#DIV/0!"
    with pytest.raises(fdm.FdmError, match=r"line 7 .* '#DIV/0!' in column 3"):
        read(save(tmp_path / "x.csv", rows, before="\n"))
