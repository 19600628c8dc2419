import csv
import io
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from groupwise import GroupwiseError
from groupwise.data.files.tables import read_table
from tests.data.reading import read_rows, values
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
        f'My prompts, "request,,\n,,\nprompt,answer,,\n{QUOTED},007,,\n,,,\n\n  \ncaf\xe9,NA\n',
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
    ((_, row),) = read(tmp_path, "prompt,answer\n" + "x" * (limit + 1) + ",")
    assert (len(row["prompt"]), row["answer"], csv.field_size_limit()) == (limit + 1, "", limit)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("question,answer\na,1\n", "no header line with 'prompt'. It starts with 'question,answer'"),
        ("prompt,answer,answer\na,1,2\n", "two columns named 'answer'"),
        ("prompt,answer\na,1\nb, or c,2\n", "line 3 has more cells"),
        ('prompt,answer\na,1\n"b,2\nc,3\n', "line 3 has a quote"),
        ("prompt,answer\na,1\nb\n", "line 3 has 1 of the header's 2 cells"),
        ('prompt\tanswer\n"Hi, he said\t1\nb\t2\nis 5"\t3\n', "line 2 has a quote that closes on line 4"),
        ('prompt\tanswer\n"a\t1"\n', "line 2 has 1 of the header's 2 cells"),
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


_CELL = st.text('ab7 ",;|\t\n\xe9', max_size=6)
_TABLES = st.lists(st.tuples(_CELL.map("q{}".format), _CELL, _CELL), min_size=1, max_size=4)
_HEADER = ["Prompt", "answer", "note"]


def cells_read(text):
    return [tuple(row.values()) for _, row in read_table("a", iter(io.StringIO(text, newline="")), ["prompt"])]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    _TABLES,
    st.sampled_from(",;|\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
def test_any_table_that_a_csv_writer_saves_is_read_back(rows, separator, line_end, quoting, has_a_title):
    writer = csv.writer(file := io.StringIO(), delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerows([*[["My prompts"], []] * has_a_title, _HEADER, *rows, ["", "", ""]])
    try:
        assert cells_read(file.getvalue()) == rows
    except GroupwiseError as error:
        assert separator == "\t" and "look like whole rows" in str(error)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(*[st.sampled_from(["a", '"a', 'a"', 'a "b" c'])] * 3), min_size=1, max_size=4))
def test_a_tsv_file_without_quoting_is_read_as_written_or_refused_with_the_line(rows):
    try:
        assert cells_read("\n".join(map("\t".join, [_HEADER, *rows]))) == rows
    except GroupwiseError as error:
        assert ", line " in str(error) and any(cell[0] == '"' for row in rows for cell in row)


def workbook(path, *rows, change=lambda book: None):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    change(book)
    book.save(path)
    return path


def test_a_workbook_gives_the_text_that_it_shows(tmp_path):
    def dress(book):
        book.active["B4"].number_format, book.active["B5"].number_format = "000", "0%"
        book.create_sheet("Notes", 0).append(["Ask me"])

    cells = [7, 0.5, 0.1 + 0.2, True, date(2024, 2, 1), None, "007", "a_x000D_\nb"]
    rows = [["Agents"], [], ["prompt", "answer"], *([12, cell] for cell in cells), [None, None]]
    shown = ["007", "50%", "0.3", "TRUE", "2024-02-01", "", "007", "a\nb"]
    assert values(workbook(tmp_path / "a.xlsx", *rows, change=dress)) == [{"prompt": "12", "answer": a} for a in shown]


def test_a_workbook_that_could_be_misread_is_refused(tmp_path):
    with pytest.raises(GroupwiseError, match="cell B2 has the formula '=1.1' and no result"):
        values(workbook(tmp_path / "a.xlsx", ["prompt", "answer"], ["a", "=1+1"]))
    with pytest.raises(GroupwiseError, match="prompts on the sheets"):
        values(workbook(tmp_path / "a.xlsx", ["prompt"], change=lambda book: book.copy_worksheet(book.active)))
