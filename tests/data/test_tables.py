import csv

import pytest

from groupwise import GroupwiseError
from groupwise.data.rows import read_rows
from tests.tiny import tiny_trainer

ROWS = [{"prompt": 'say "a", then; b\nor c', "answer": "007"}, {"prompt": "caf\xe9", "answer": "NA"}]
QUOTED = '"say ""a"", then; b\nor c"'
CLEAN = f"prompt,answer\n{QUOTED},007\ncaf\xe9,NA\n"


def read(folder, text, name="rows.csv"):
    (folder / name).write_bytes(text.encode())
    return list(read_rows(folder / name))


@pytest.mark.parametrize("name", ["rows.csv", "ROWS.TSV"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        f"prompt\tanswer\n{QUOTED}\t007\ncaf\xe9\tNA",
        f"sep=;\nprompt;answer\n{QUOTED};007\ncaf\xe9;NA\n",
        f'"prompt"|"answer"\n{QUOTED}|"007"\n"caf\xe9"|"NA"\n',
        f"prompt, answer\n{QUOTED}, 007\ncaf\xe9, NA\n",
        f'My prompts, "draft,,\n,,\nprompt,answer,,\n{QUOTED},007,,\n,,,\n\n  \ncaf\xe9,NA\n',
        f",prompt,answer\n0,{QUOTED},007\n1,caf\xe9,NA\n",
        f"prompt,answer\n{QUOTED},007\nprompt,answer\ncaf\xe9,NA\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, text):
    assert [row for _, row in read(tmp_path, text, name)] == ROWS


def test_rows_are_labelled_with_the_line_on_which_they_start(tmp_path):
    assert [source.rpartition(", ")[2] for source, _ in read(tmp_path, "title\n" + CLEAN)] == ["line 3", "line 5"]


def test_in_a_table_of_one_column_separators_are_text(tmp_path):
    assert [row for _, row in read(tmp_path, 'Prompt\n1, 2; 3\n"a,\nb"\n')] == [
        {"Prompt": "1, 2; 3"},
        {"Prompt": "a,\nb"},
    ]


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_left_alone(tmp_path):
    limit = csv.field_size_limit()
    ((_, row),) = read(tmp_path, "prompt,answer\n" + "x" * (limit + 1))
    assert (len(row["prompt"]), row["answer"], csv.field_size_limit()) == (limit + 1, "", limit)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("question,answer\na,1\n", "no header line with 'prompt'. It starts with 'question,answer'"),
        ("prompt,answer,answer\na,1,2\n", "two columns named 'answer'"),
        ("prompt,answer\na,1\nb, or c,2\n", "line 3 has more cells"),
        ('prompt,answer\na,1\n"b,2\nc,3\n', "line 3 has a quote"),
        ('prompt,answer\n"b" or c,2\n', "line 2 has a quote"),
        ("prompt,answer\n\"[{'role': 'user', 'content': 'a'}]\",2\n", "line 2 holds a chat as text"),
    ],
)
def test_a_table_that_could_be_misread_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(GroupwiseError, match=message):
        read(tmp_path, text)


def test_a_run_on_a_table_with_a_template_gives_rewards_the_values_as_written(tmp_path):
    def reward(completion, prompt, code):
        seen.add((prompt, code))
        return len(completion)

    seen = set()
    (tmp_path / "a.csv").write_text("Agents\nName;Code\nbond;007\n")
    tiny_trainer(data=tmp_path / "a.csv", rewards=reward, prompt_template="who is {name}?", steps=1).train()
    assert seen == {("who is bond?", "007")}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"prompt_template": "hi"}, "names no column"), ({"prompt_template": "{a}", "prompt_column": "a"}, "Keep one")],
)
def test_a_template_that_cannot_take_effect_is_refused(options, message):
    with pytest.raises(GroupwiseError, match=message):
        tiny_trainer(**options)
