"""A data file's copy with one more column keeps all that the file had."""

import csv
import datetime as dt
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuneproof.data.formats import copying, json_files
from tuneproof.data.formats.copying import UserFile, copy_with_column
from tuneproof.data.formats.table import Match


def copy(path, texts, name=None):
    destination = path.with_name(name or f"copy{path.suffix}")
    copy_with_column(UserFile(path, lambda cells: Match.NAMED * ("text" in cells)), destination, "reply", texts)
    return destination


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.csv", 'id,text\r\n1,"a\r\nb"\r\n\r\n2,\r\n', 'id,text,reply\r\n1,"a\r\nb",x\r\n\r\n2,,"y, z"\r\n'),
        ("a.csv", "\ufeffExport\n\ntext; n\na;007\n;\nb", '\ufeffExport\n\ntext; n;reply\na;007;x\n;;\nb;;"y, z"'),
        ("a.csv", ",text\n0,a,,\n,text\n1,b\n", ',text,,,reply\n0,a,,,x\n,text,,,reply\n1,b,,,"y, z"\n'),
        ("a.csv", "```\ntext,n\ra,1\rb,2\r```", '```\ntext,n,reply\ra,1,x\rb,2,"y, z"\r```'),
        ("a.tsv", 'text\na, b\n"c\nd"\n', 'text\treply\na, b\tx\n"c\nd"\t"y, z"\n'),
        ("a.tsv", 'n\ttext\n1\t"a\n2\tb\n', 'n\ttext\treply\n1\t"""a"\tx\n2\tb\t"y, z"\n'),
        (
            "a.jsonl",
            '{"text":"\\u00e9","n":1.50}\r\n\r\n{ }',
            '{"text":"\\u00e9","n":1.50, "reply": "x"}\r\n\r\n{"reply": "y, z" }',
        ),
        (
            "a.json",
            '\ufeff[{"text": "}"\n}, {"text": {}}]\n',
            '\ufeff[{"text": "}", "reply": "x"\n}, {"text": {}, "reply": "y, z"}]\n',
        ),
        (
            "a.json",
            '{"data": [{"text": 1}, {}], "v": {}}',
            '{"data": [{"text": 1, "reply": "x"}, {"reply": "y, z"}], "v": {}}',
        ),
    ],
)
def test_a_text_file_keeps_its_characters(tmp_path, monkeypatch, name, before, after):
    monkeypatch.setattr(json_files, "CHUNK", 7)
    monkeypatch.setattr(json_files, "LONGEST_TOKEN", 5)
    (tmp_path / name).write_bytes(before.encode())
    assert copy(tmp_path / name, ["x", "y, z"]).read_bytes().decode() == after


CELL = st.text('ab ,;\t"\n\r\u2028é', max_size=6)


@given(rows=st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), separator=st.sampled_from(",;"))
def test_any_cells_and_replies_come_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("cells") / "rows.csv"
    table = [["id", "text", "reply"], *([str(row), text, f"r{reply}"] for row, (text, reply) in enumerate(rows))]
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=separator).writerows(row[:2] for row in table)
    with copy(path, [row[2] for row in table[1:]]).open(newline="", encoding="utf-8-sig") as file:
        assert list(csv.reader(file, delimiter=separator)) == table


@pytest.mark.parametrize(("before", "after"), [("cp1251", "utf-8-sig"), ("utf-16", "utf-16")])
def test_the_copy_s_encoding_holds_any_reply(tmp_path, before, after):
    text = "Моя карта до сих пор не пришла и я не знаю что делать"
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(f"text\n{text}\n".encode(before)))
    assert gzip.decompress(copy(path, ["赤"], "b.csv.gz").read_bytes()) == f"text,reply\n{text},赤\n".encode(after)


FORMULAS = ["=1+1", " @SUM(A1)", "-2+cmd|' /c calc'!A0", "\t=1", "-5", "#N/A"]


def test_no_reply_is_a_formula_in_csv(tmp_path):
    (path := tmp_path / "a.csv").write_text("text\n" + "=own\n" * len(FORMULAS))
    _, *rows = csv.reader(io.StringIO(copy(path, FORMULAS).read_text()))
    assert rows == [["=own", reply] for reply in [*(f"'{text}" for text in FORMULAS[:4]), "-5", "#N/A"]]


def test_a_workbook_keeps_its_cells_and_replies_are_text(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = "notes"
    page, replies = book.create_sheet("Tickets"), [*FORMULAS, None, "\x1b"]
    rows = [["Export"], [], ["text", "when", "sum"], *([f"a\n{n}", dt.datetime(2020, 1, 2), n / 2] for n in range(8))]
    rows[4].append("beside")
    for row in rows:
        page.append(row)
    page["C4"].number_format = "0.00%"
    book.save(path := tmp_path / "a.xlsx")
    after = openpyxl.load_workbook(copy(path, replies))
    assert [row[:4] for row in after["Tickets"].values] == list(page.values) and after.sheetnames == book.sheetnames
    assert after["Tickets"]["C4"].number_format == "0.00%"
    added = after["Tickets"]["E"][2:]
    assert [cell.value for cell in added] == ["reply", *FORMULAS, None, "_x001B_"]
    assert {cell.data_type for cell in added if cell.value} == {"s"}


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_arrow_columns_keep_their_types(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(copying, "ROWS_PER_GROUP", 2)
    columns = {"text": ["a", None, "c"], "n": pa.array([0.1, None, 2], pa.float32()), "day": [dt.date(2020, 1, 2)] * 3}
    table, path = pa.table(columns, metadata={"by": "me"}), tmp_path / f"a{suffix}"
    with (pq.ParquetWriter if suffix == ".parquet" else pa.ipc.new_stream)(str(path), table.schema) as writer:
        writer.write_table(table)
    copied = copy(path, ["=x", None, "z"])
    after = pq.read_table(copied) if suffix == ".parquet" else pa.ipc.open_stream(copied).read_all()
    assert after == table.append_column("reply", [["=x", None, "z"]]) and after.schema.metadata == {b"by": b"me"}


def test_a_row_without_a_reply_has_null_in_json(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": ""}\n{"text": "a"}\n')
    lines = copy(path, [None, "=\u2028"]).read_text().splitlines()
    assert [json.loads(line)["reply"] for line in lines] == [None, "=\u2028"]
