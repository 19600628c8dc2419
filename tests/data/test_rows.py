import gzip
import json

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from groupwise import GroupwiseError, Source
from groupwise.data.rows import is_stream
from tests.data.reading import feed, values

ROWS = [{"prompt": "caf\xe9\u2028one", "answer": "007"}, {"prompt": "two", "answer": 2}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize("name", ["rows.jsonl", "ROWS.JSON", "rows.jsonl.gz"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n  \n" + "\n\n".join(LINES) + " \n\n",
        json.dumps(ROWS, indent=2),
        json.dumps({"data": ROWS}),
        json.dumps({"version": 1, "Data": ROWS, "notes": ["a"]}, indent=2),
        json.dumps({"columns": ["prompt", "answer"], "data": [list(row.values()) for row in ROWS]}),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    assert values(tmp_path / name) == values(str(tmp_path / name)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": b}', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n\n"b"', "line 3 is a str"),
        ("a.jsonl", LINES[0].encode("utf-16"), "Save it as UTF-8"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.xlsx", b"", "not a whole Excel workbook"),
        ("a.xls", b"", "must be .jsonl, .json, .csv"),
        ("a.csv.gz", gzip.compress(b"prompt\na\n" * 99)[:-9], "not a whole gzip file"),
        ("a.json", b'[{"prompt": "a"}\n{"prompt": "b"}]', "line 2 is not valid JSON: a comma"),
        ("a.json", b'[{"prompt": "a"},\n', "line 2 is not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GroupwiseError, match=f"{name}.*{message}"):
        values(tmp_path / name)


def test_parquet_keeps_chats_and_types(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "hi"}], "answer": "007", "level": 3, "tags": ["a"]}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.PARQUET")
    assert values(tmp_path / "rows.PARQUET") == rows


def test_datasets():
    dataset = datasets.Dataset.from_list(ROWS[:1])
    assert values(dataset) == values(dataset.to_iterable_dataset()) == ROWS[:1]
    assert (is_stream(dataset), is_stream(dataset.to_iterable_dataset())) == (False, True)
    with pytest.raises(GroupwiseError, match="Pass one split"):
        values(datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize("layout", ["lines", "list", "wrapped"])
def test_json_is_read_the_same_wherever_a_block_of_its_text_ends(tmp_path, monkeypatch, layout):
    rows = [{"prompt": f'{n} "\xe9\n\U0001f600', "a": [n * 1e-7, None, True], "b": -float("inf")} for n in range(9)]
    whole = {"lines": "\n".join(map(json.dumps, rows)), "list": json.dumps(rows, indent=1)}
    (tmp_path / "a.json").write_text(whole.get(layout) or json.dumps({"data": rows, "version": 2}))
    for size in range(12, 90):
        monkeypatch.setattr("groupwise.data.files.json_rows._BLOCK", size)
        assert values(tmp_path / "a.json") == rows


def test_a_drawn_row_has_the_values_of_its_file_even_after_that_is_edited(tmp_path):
    cells = ["007", 7, 7.0, 10**30, "2024-01-01", None, [1, "a"], {"a": 1}, {"b": None}, "\ud800", True]
    rows = [{"prompt": "a"}, *({"prompt": "a", "cell": cell} for cell in cells)] * 200
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompts = feed(file)
    file.write_text("")
    drawn = prompts.next_batch(len(rows))
    assert repr([{"prompt": each.content, **each.columns} for each in drawn]) == repr(rows)
    assert drawn[-1].source == f"{file}, line 2400"


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    (tmp_path / "a.TXT").write_bytes('\ufeff"a", b\r\n\r\n  c\t007\r\n'.encode())
    assert values(tmp_path / "a.TXT") == [{"prompt": '"a", b'}, {"prompt": "  c\t007"}]
    (tmp_path / "a.TXT").write_text("Prompt\tanswer\nsay\t007\n")
    assert values(tmp_path / "a.TXT") == [{"Prompt": "say", "answer": "007"}]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_text_is_read_in_the_encoding_that_is_given(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("prompt\ncaf\xe9\n", encoding=encoding)
    with pytest.raises(GroupwiseError, match="not UTF-8 text.*give its encoding"):
        values(tmp_path / "a.csv")
    assert values(Source(tmp_path / "a.csv", encoding=encoding)) == [{"prompt": "caf\xe9"}]
    with pytest.raises(GroupwiseError, match="Unknown encoding 'rot13'"):
        Source(tmp_path / "a.csv", encoding="rot13")


def test_shards_are_read_in_order_from_a_folder_or_a_pattern(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "README.txt").write_text("About")
    for number in (10, 2, 1):
        (tmp_path / f"data/train-{number}.jsonl").write_text(json.dumps({"prompt": str(number)}))
    want = [{"prompt": text} for text in ("1", "2", "10")]
    assert values(tmp_path) == values(f"{tmp_path}/data/train-*.jsonl") == want
    (tmp_path / "data/test.jsonl").write_text(json.dumps({"prompt": "held out"}))
    with pytest.raises(GroupwiseError, match="several splits: test, train. Name the files"):
        values(tmp_path)
    for other, message in (("testset.jsonl", "splits"), ("heldout.jsonl", "splits"), ("b.jsonl.zst", "formats")):
        (folder := tmp_path / other.replace(".", "-")).mkdir()
        (folder / "data.jsonl").touch(), (folder / other).touch()
        with pytest.raises(GroupwiseError, match=f"several {message}"):
            values(folder)
    datasets.Dataset.from_list(want).save_to_disk(tmp_path / "saved")
    assert values(tmp_path / "saved") == want
