"""The built-in rewards that need no model."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import pytest

from groupwise import GroupwiseError
from groupwise.rewards import exact_match, length_penalty, math_equal, regex, think_format, valid_json
from tests.rewards.test_final_answers import layouts, marked
from tests.shared import SHARED, needs_shared
from tests.tiny import tiny_trainer


@pytest.mark.parametrize(
    ("completion", "answer", "want"),
    [
        (" 007\n", "007", 1),
        ("7", "007", 0),
        ("Paris.", "Paris", 0),
        ("<think>Rome?</think>Paris", ["Lutetia", "Paris"], 1),
        ("<answer>1</answer> or <answer> 2 </answer>", 2, 1),
        ("<think><answer>2</answer></think>3", 2, 0),
        ("", " ", None),
        ("None", None, None),
        *((said, 7.0, 1) for said in ("7", "7.00", "Answer: 7")),
        *((said, "Paris", 1) for said in ("Answer: **Paris**", "**Answer: Paris**", r"\boxed{\text{Paris}}")),
        ("7.0", "7", 0),
        ("it is 7", 7, 0),
    ],
)
def test_exact_match(completion, answer, want):
    assert exact_match(completion, answer) == want


@pytest.mark.parametrize(
    ("completion", "answer", "want"),
    [
        (r"So it is \boxed{\frac{2}{4}}.", 0.5, 1),
        ("The answer is $(x+1)^2$", "x^2+2x+1", 1),
        (r"<answer>\sqrt{8}</answer>", r"2\sqrt{2}", 1),
        ("She pays 1,200 dollars.", "3 * 400 = 1200\n#### 1200", 1),
        (r"\boxed{0.00001}", 1e-5, 1),
        (r"\boxed{3}", r"Since $1+1$ is even, \boxed{2}", 0),
        ("No idea", "2", 0),
        ("2", "", None),
        ("1/2", ["3", "0.5"], 1),
        *((bare, "2", 0) for bare in (r"2\sqrt{3}", "2^{10}", r"<think>hm</think>2\pi", r"The answer is 2\pi.")),
        (r"\sqrt{8}", r"2\sqrt{2}", 1),
        (r"So the area is \pi \cdot 2 square metres.", r"2\pi", 1),
        ("1 + x", "x+1", 1),
        (r"\boxed{0.0000002}", "0.0000004", 0),
        (r"\boxed{(0.0000002,1)}", "(0.0000004,1)", 0),
        (r"\boxed{2^{-100}}", "2^{-99}", 0),
        (r"\boxed{Amy}", "May", 0),
        (r"\boxed{\text{may}}", "May", 1),
        ("Take $k=2$.\nAnswer: 3\\sqrt{7}", r"3\sqrt{7}", 1),
        *(("Take $k=2$.\nAnswer: 3\\sqrt{7}", gold, 0) for gold in "237"),
        *((said, "13", 0) for said in ("Either 11 or 13.", "Either $11$ or $13$.", r"\boxed{11} or \boxed{13}")),
        (r"\boxed{11} is wrong, so \boxed{13}", "13", 1),
        (r"<think>It may be \boxed{12}, but", "12", 0),
        *((rf"\boxed{{{said}}}", gold, 0) for said, gold in [("2", "2ab"), ("5", "5t"), ("x+2h", "x+2"), ("2c", "2d")]),
        *((rf"\boxed{{5 \text{{ {unit}}}}}", "5", unit == "cm") for unit in ("cm", "million", "or more", "p.m.")),
        (r"\boxed{5 \text{ million}}", "5000000", 1),
        (r"\boxed{4:30 \text{ p.m.}}", r"4:30 \text{ a.m.}", 0),
        (r"\boxed{1010_3}", "1010_2", 0),
        (r"\boxed{2ab}", "2ba", 1),
        *((rf"\boxed{{{said}}}", "15", 1) for said in ("15 cm", r"15\,\mathrm{cm}^2", r"15^\circ", r"\$15")),
        *(("Answer: 5, since $k=2$", gold, gold == "5") for gold in "52"),
        ("(1, 2)", "(1,2)", 1),
        ("1,000", "1000", 1),
        ("#### 18", "18", 1),
        (r"She has 18 \text{ apples}", "18", 1),
        (r"With 3^2 = 9, she has 18 apples.", "18", 1),
    ],
)
def test_math_equal(completion, answer, want):
    assert math_equal(completion, answer) == want


@needs_shared("math500")
def test_math500_is_paid_under_every_marker_and_layout_and_not_for_the_next_problem():
    rows = list(map(json.loads, (SHARED / "math500/test.jsonl").read_text().splitlines()))
    for row in rows:
        for said, gold in product(marked(row["answer"]), [row["solution"], *layouts(row["answer"])]):
            assert math_equal(said, gold) == 1
        assert math_equal(rf"\boxed{{\displaystyle {row['answer']}}}", row["answer"]) == 1  # which is not the same text
    pairs = [(row["answer"], following["answer"]) for row, following in pairwise([*rows, rows[0]])]
    assert {(said, gold) for said, gold in pairs if math_equal(rf"\boxed{{{said}}}", gold)} == {
        ("5", "x=5"),
        ("7", "7"),
        ("3", "3"),
    }


def test_math_equal_works_in_a_run_and_off_the_main_thread():
    assert tiny_trainer(data=[{"prompt": "a", "answer": "1"}], rewards=math_equal, steps=1).train()[0]["reward"] >= 0
    with ThreadPoolExecutor() as pool:
        assert pool.submit(math_equal, r"\boxed{1/2}", "0.5").result() == 1


@pytest.mark.parametrize(
    "frame", ["{}", "${}$", r"\boxed{{\text{{{}}}}}", "<answer>{}</answer>", r"$\{{1, \text{{{}}}\}}$", "answer: 1+{}"]
)
def test_math_equal_runs_no_code(tmp_path, monkeypatch, frame):
    monkeypatch.chdir(tmp_path)
    assert math_equal(frame.format("open('ran','w')"), "2") == 0
    assert list(tmp_path.iterdir()) == []


def test_valid_json():
    texts = ['{"a": [1]}', "<think>x</think> []", "3", '{"a": NaN}', "{'a': 1}", "{} and", "[" * 100_000]
    assert [valid_json(text) for text in texts] == [1, 1, 0, 0, 0, 0, 0]


def test_think_format():
    texts = [
        "\n<think>a</think>b",
        "<think>a</think> ",
        "a</think>b",
        "so <think>a</think>b",
        "<think></think>b</think>",
    ]
    assert [think_format(text) for text in texts] == [1, 0, 0, 0, 0]
    assert [think_format(text, think_prefilled=True) for text in texts] == [0, 0, 1, 0, 0]


def test_regex():
    assert [regex(r"^\d+$")(text) for text in ("12", "a12")] == [1, 0]


def test_length_penalty_is_dapos():
    penalty = length_penalty(max_tokens=10, buffer=4)
    assert [penalty("", [0] * length) for length in (1, 6, 7, 9, 10, 11)] == [0, 0, -0.25, -0.75, -1, -1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: regex("("), "not a regular expression"),
        (lambda: length_penalty(4, 10), "must not exceed"),
        (lambda: tiny_trainer(rewards=regex), r"Pass regex\(...\), not regex itself"),
    ],
)
def test_settings_are_checked(make, message):
    with pytest.raises(GroupwiseError, match=message):
        make()
