"""How the command spells ids, flags and CSV. These need no model."""

import csv
import shlex

import numpy as np
import pyarrow as pa
import pytest

from jaxfm.cli.flags import in_flags
from jaxfm.cli.ids import as_known, training_ids
from jaxfm.cli.output import print_figures, write_columns


@pytest.mark.parametrize(
    ("known", "written", "matched"),
    [
        (["7", "8"], ["7.0", "8", "9.0", "007", "7e0"], ["7", "8", "9.0", "007", "7e0"]),
        (["7", "7.0"], ["7.0", "7"], ["7.0", "7"]),
        (["2.0", "2.5"], ["2", "2.5"], ["2.0", "2.5"]),
        (["NA", "DE"], ["NA", None], ["NA", None]),
        (["7"], ["NA", "7", None], [None, "7", None]),
        ([" a", "e\u0301"], ["a", "é"], [" a", "e\u0301"]),
    ],
)
def test_ids_match_what_training_saw(known, written, matched):
    assert as_known(pa.chunked_array([written]), pa.array(known)).to_pylist() == matched


def test_training_drops_the_point_only_from_a_column_of_whole_numbers():
    assert training_ids(pa.chunked_array([["7.0", None, "8"]])).to_pylist() == ["7", None, "8"]
    assert training_ids(pa.chunked_array([["7.0", "7.1"]])).to_pylist() == ["7.0", "7.1"]


def test_suggested_names_can_be_pasted_into_a_shell():
    names = ["user id", "City, state", "it's", "a[0]", "$HOME"]
    flag, value = shlex.split(in_flags(f"categorical={names}"))
    assert (flag, next(csv.reader([value]))) == ("--categorical", names)


@pytest.mark.parametrize("separator", ",;")
def test_a_label_never_starts_a_cell(tmp_path, separator):
    heading = f"P(y=a{separator}=1+1)"
    write_columns({heading: np.array([0.1], np.float32)}, tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert list(csv.reader(lines, delimiter=separator)) == [[heading], ["0.1"]]


def test_an_undefined_figure_is_valid_json(capsys):
    print_figures({"auc": float("nan")}, as_json=True)
    assert capsys.readouterr().out == '{"auc": null}\n'


def test_control_characters_in_a_heading_are_spelled_out(capsys):
    write_columns({"P(y=a\t=1\n=2\x1b[2J)": [0.5], "low": [0.25]}, None)
    assert capsys.readouterr().out == "P(y=a\\t=1\\n=2\\x1b[2J),low\n0.5,0.25\n"


def test_a_table_shows_the_log_density_unless_it_only_negates_the_log_loss(capsys):
    print_figures({"log_loss": 0.5, "log_density": -0.5}, as_json=False)
    print_figures({"log_density": -0.25}, as_json=False)
    assert capsys.readouterr().out.split() == ["log_loss", "0.5000", "log_density", "-0.2500"]
