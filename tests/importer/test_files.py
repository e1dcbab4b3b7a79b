"""result.json and progress.csv, as kills, editors and spreadsheets leave them."""

import csv
import io
import re

import pytest

from rl_tracking.errors import FormatError
from rl_tracking.importer._survey import survey
from rl_tracking.results._flatten import flatten
from rl_tracking.utils.notices import Notices
from tests.support.recorded import real_results
from tests.support.sweeps import warnings
from tests.support.tune_folders import scored, write_trial


def read(folder):
    notices = Notices()
    return [result for _, result, _ in survey(folder, notices).stream(notices)]


@pytest.fixture
def table(tmp_path):
    extra = {"note": 'café; "a", b', "loss": {"total": 1e-05}, "lengths": [1, 2.5]}
    results = [result | extra for result in scored([1.234, -0.5, 1234.5])]
    return write_trial(tmp_path / "trial", results, files=["progress.csv"]) / "progress.csv"


@pytest.fixture
def lines(tmp_path):
    return write_trial(tmp_path / "trial", scored([1, 2, 3])) / "result.json"


def resaved(text, delimiter=",", change=lambda cell: cell, **options):
    file = io.StringIO()
    rows = ([change(cell) for cell in row] for row in csv.reader(io.StringIO(text)))
    csv.writer(file, delimiter=delimiter, **options).writerows(rows)
    return file.getvalue()


def german(cell):
    if re.fullmatch(r"-?[\d.]+(e-\d+)?", cell):
        return cell.replace(".", ",").replace("e", "E").replace("1234,", "1.234,")
    return {"False": "FALSCH"}.get(cell, cell)


SAVED = {
    "BOM and CRLF": lambda text: resaved(text).encode("utf-8-sig"),
    "CR": lambda text: resaved(text, lineterminator="\r").encode(),
    "semicolons": lambda text: resaved(text, ";").encode(),
    "decimal commas": lambda text: resaved(text, ";", german).encode("cp1252"),
    "quoted decimal commas": lambda text: resaved(text, ",", german).encode(),
    "UTF-16 and tabs": lambda text: resaved(text, "\t").encode("utf-16"),
    "all quoted": lambda text: resaved(text, quoting=csv.QUOTE_ALL).encode(),
    "accountants": lambda text: text.replace("-0.5", "(0.5)").encode(),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,,\n").encode(),
    "empty columns": lambda text: text.replace("\n", ",,\n").encode(),
    "title": lambda text: ("sep=;\nMy run;;\n\n" + resaved(text, ";")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_spreadsheets_csv_gives_the_same_results(table, how, caplog):
    expected = read(table.parent)
    assert [result["score"] for result in expected] == [1.234, -0.5, 1234.5]
    assert (expected[0]["loss"], expected[0]["lengths"]) == ({"total": 1e-05}, [1, 2.5])

    table.write_bytes(SAVED[how](table.read_text("utf-8")))

    assert read(table.parent) == expected
    assert warnings(caplog) == []


@pytest.mark.parametrize("name", ["oldstack_ppo_multiagent", "ppo_odd_agent_ids"])
def test_both_files_give_the_same_metrics(tmp_path, name):
    metrics = []
    for file in ("result.json", "progress.csv"):
        folder = write_trial(tmp_path / file, real_results(name), files=[file], every_column=True)
        # Tune's CSV cannot tell a slash in a key from nesting, so the values alone are compared.
        metrics.append([sorted(map(repr, flatten(result).values())) for result in read(folder)])
    assert metrics[0] == metrics[1]
    assert len(metrics[0][0]) > 50


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[1:], "has no header"),
        (lambda rows: [rows[0], *rows[:0:-1]], "line 3: iteration 2 follows iteration 3"),
        (lambda rows: [*rows, "Mean,411.7"], "line 5, has 2 cells for 12 columns"),
        (lambda rows: [*rows, "5," + rows[-1]], "line 5, has 13 cells for 12 columns"),
        (lambda rows: [*rows, "411.7" + "," * 11], "line 5, has '' as its training_iteration"),
        (lambda rows: [rows[0].replace("note", "score"), *rows[1:]], "'score' twice"),
        (lambda rows: [row.replace("-0.5", '"-0,5"') for row in rows], "line 2: '1.234' in the"),
    ],
)
def test_a_csv_that_cannot_be_trusted_names_file_and_cause(table, change, message):
    table.write_text("\n".join(change(table.read_text("utf-8").splitlines())) + "\n", "utf-8")
    with pytest.raises(FormatError, match=f"^{re.escape(str(table))}.*{message}"):
        read(table.parent)


def test_a_cell_that_became_a_date_is_named(table, caplog):
    table.write_text(table.read_text("utf-8").replace("1.234,", "01. Mai,"), "utf-8")
    assert [result["score"] for result in read(table.parent)][1:] == [-0.5, 1234.5]
    assert "line 2: '01. Mai' in the column 'score' is no number" in warnings(caplog)[0]


def test_a_column_that_was_given_a_unit_is_named(table, caplog):
    table.write_text(table.read_text("utf-8").replace("1e-05", "0.5 ms"), "utf-8")
    read(table.parent)
    assert "'0.5 ms' in the column 'loss/total' is no number" in warnings(caplog)[0]


def test_json_with_numbers_in_quotes_is_refused(lines):
    lines.write_text(re.sub(r": ([\d.]+)", r': "\1"', lines.read_text()))
    with pytest.raises(FormatError, match=r"line 1.*numbers are in quotes"):
        read(lines.parent)


@pytest.mark.parametrize("file", ["table", "lines"])
def test_a_torn_last_line_is_left_out(request, file, caplog):
    path = request.getfixturevalue(file)
    path.write_bytes(path.read_bytes()[:-60])
    assert [result["training_iteration"] for result in read(path.parent)] == [1, 2]
    assert len(warnings(caplog)) == 1 and "was cut off" in warnings(caplog)[0]


def test_a_result_that_a_restore_appended_to_a_torn_one_is_kept(lines):
    first, second, third = lines.read_text().splitlines(keepends=True)
    lines.write_text(first + second[:50] + second + third)
    assert [result["score"] for result in read(lines.parent)] == [1, 2, 3]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_a_windows_editor_saved(lines, encoding):
    expected = read(lines.parent)
    lines.write_bytes(lines.read_text().replace("\n", "\r\n\r\n").encode(encoding))
    assert read(lines.parent) == expected


def test_an_empty_result_json_gives_way_to_the_csv(table):
    table.with_name("result.json").touch()
    assert len(read(table.parent)) == 3


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
@pytest.mark.parametrize("tail", [b"", b"\0" * 4096], ids=["whole", "zeros"])
def test_one_accent_is_read_in_each_encoding(tmp_path, encoding, tail):
    text = "training_iteration,durée\n" + "".join(f"{n},1.5\n" for n in range(1, 4))
    (tmp_path / "progress.csv").write_bytes(text.encode(encoding) + tail)
    assert [result["durée"] for result in read(tmp_path)] == [1.5] * 3


def test_rounded_numbers_are_read_once_saved_as_the_error_advises(tmp_path):
    (tmp_path / "progress.csv").write_text("training_iteration;score\n1;1.234\n")
    with pytest.raises(FormatError, match="commas between cells, decimal points"):
        read(tmp_path)
    (tmp_path / "progress.csv").write_text("training_iteration,score\n1,1.234\n")
    assert read(tmp_path)[0]["score"] == 1.234


def test_sorted_rows_are_read_once_sorted_as_the_error_advises(tmp_path):
    first, second, third = scored([1, 2, 3])
    retried = second | {"timestamp": third["timestamp"] + 1, "iterations_since_restore": 1}
    results = [third, second, retried, first]
    with pytest.raises(FormatError, match="by timestamp, then by training_iteration"):
        read(write_trial(tmp_path, results))
    results.sort(key=lambda result: (result["timestamp"], result["training_iteration"]))
    assert len(read(write_trial(tmp_path, results))) == 4


def test_a_damaged_line_points_to_the_csv_only_if_there_is_one(lines):
    lines.write_text("oops\n" + lines.read_text())
    with pytest.raises(FormatError, match=r"delete such lines\.$"):
        read(lines.parent)
    write_trial(lines.parent, scored([1, 2]), files=["progress.csv"])
    with pytest.raises(FormatError, match="move the file away"):
        read(lines.parent)
    lines.unlink()
    assert len(read(lines.parent)) == 2
