import json

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from groupwise import GroupwiseError
from groupwise.data.rows import is_stream, read_rows

ROWS = [{"prompt": "caf\xe9\u2028one", "answer": "007"}, {"prompt": "two", "answer": 2}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def values(data):
    return [row for _, row in read_rows(data)]


@pytest.mark.parametrize("name", ["rows.jsonl", "ROWS.JSON"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n  \n" + "\n\n".join(LINES) + " \n\n",
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert values(tmp_path / name) == values(str(tmp_path / name)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": b}', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n\n"b"', "line 3 is a str"),
        ("a.jsonl", LINES[0].encode("utf-16"), "Save it as UTF-8"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.xlsx", b"", "must be .jsonl, .json, .csv, .tsv or .parquet"),
    ],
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
