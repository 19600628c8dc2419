"""Hub datasets, streams and mixes."""

import json
from collections import Counter

import pandas
import pytest
from datasets import Dataset

from groupwise import GroupwiseError, GroupwiseWarning, Source
from tests.data.reading import feed, read_rows
from tests.tiny import tiny_trainer


def rows(letter, count):
    return [{"prompt": f"{letter}{number}"} for number in range(count)]


def contents(prompts):
    return [prompt.content for prompt in prompts]


def test_every_batch_of_a_mix_follows_the_weights_whatever_the_sizes():
    mixed = feed([Source(rows("a", 2), weight=3), iter(rows("b", 100))])
    for start in (0, 8, 16):
        assert Counter(text[0] for text in contents(mixed.next_batch(8, after=start))) == {"a": 6, "b": 2}


def test_a_mix_outlives_a_stream():
    with pytest.warns(GroupwiseWarning, match="ran out. The other sources go on"):
        batch = feed([Source(iter(rows("a", 1))), Source(rows("b", 2))]).next_batch(5)
    assert contents(batch) == ["a0", "b0", "b1", "b0", "b1"]


def test_evaluation_takes_each_row_of_a_mix_once():
    assert tiny_trainer().evaluate([Source(rows("a", 2), weight=9), Source(rows("b", 3))])["prompts"] == 5


def test_files_with_other_column_names_mix(tmp_path):
    (tmp_path / "a.csv").write_text("My questions\nQuestion;Solution\nsay;007\n")
    (tmp_path / "b.jsonl").write_text(json.dumps({"prompt": "tell", "answer": "1.50"}))
    renamed = Source(tmp_path / "a.csv", rename={"question": "prompt", "solution": "answer"})
    prompts = feed([renamed, tmp_path / "b.jsonl"]).next_batch(2)
    assert [(each.content, each.columns) for each in prompts] == [
        ("say", {"answer": "007"}),
        ("tell", {"answer": "1.50"}),
    ]
    assert feed([str(tmp_path / "b.jsonl")] * 2).size == 2


@pytest.mark.parametrize("streaming", [False, True])
def test_a_dataset_repository(tmp_path, monkeypatch, streaming):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for split, letter in (("train", "a"), ("test", "b")):
        Dataset.from_list(rows(letter, 2)).to_parquet(tmp_path / f"repository/data/{split}-00000-of-00001.parquet")
    test = feed(Source(tmp_path / "repository", split="test", streaming=streaming))
    assert (contents(test.next_batch(3)), test.size) == (["b0", "b1", "b0"], None if streaming else 2)
    with pytest.raises(GroupwiseError, match="Cannot load the dataset .*validation.*train"):
        feed(Source(tmp_path / "repository", split="validation", streaming=streaming))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "owner/name", r"give its split too, as in Source\(id, split='train'\)"),
        (lambda: Source("owner/name", streaming=True), "also needs its split"),
        (lambda: Source(rows("a", 1), split="train"), "Remove it for a file or for rows"),
        (lambda: Source(rows("a", 1), weight=0), "weight must be above 0"),
        (lambda: Source(rows("a", 1), rename={"question": "prompt"}), "lacks a column that rename names"),
        (lambda: Source([{"prompt": "a", "q": "b"}], rename={"q": "prompt"}), "two columns of data, row 1 one name"),
        (lambda: [{"prompt": "a", "page": "x" * 20_000_000}], "row 1 has over 20,000,000 characters"),
    ],
)
def test_a_mistake_names_its_fix(make, message):
    with pytest.raises(GroupwiseError, match=message):
        feed(make())


def test_a_data_frame_gives_its_rows():
    frame = pandas.DataFrame({"prompt": ["a"], "answer": ["007"]})
    assert list(read_rows(frame)) == [("data, row 1", {"prompt": "a", "answer": "007"})]


def test_a_subclass_of_source_is_mixed_like_one():
    class Mine(Source):
        pass

    assert contents(feed([Mine(rows("a", 1)), Mine(rows("b", 1))]).next_batch(2)) == ["a0", "b0"]
