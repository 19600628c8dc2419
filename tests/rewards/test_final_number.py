import json
from decimal import Decimal
from fractions import Fraction

import numpy
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groupwise.rewards import final_number
from groupwise.rewards.answers import Answer
from groupwise.rewards.numbers import parse_number, stated_number
from tests.shared import SHARED, needs_shared

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
decimals = st.builds(
    lambda digits, places: Decimal(digits).scaleb(-places), st.integers(-(10**12), 10**12), st.integers(0, 9)
)


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("First 48, then 24, so 72.", "48 + 24 = 72\n#### 72", 1),
        ("It is 72, or else 73", "72", 0),
        ("She pays $1,200.00", 1200, 1),
        (r"\boxed{1{,}000}", "1000", 1),
        (r"5,\!000", r"1,\!000", 0),
        (r"\frac{3}{4}", r"\frac{1}{4}", 0),
        (r"-\dfrac{3}{4}", "-0.75", 1),
        ("0.00001", numpy.float64(1e-5), 1),
        ("1,2,3", "3", 0),
        ("3/4 of it", 0.75, 1),
        ("just .5", "0.50", 1),
        ("wait...5", "5", 1),
        ("0.00001", 1e-5, 1),
        ("a loss: -$5", "-5", 1),
        ("it is -5", "5", 0),
        ("pages 3-5", "5", 1),
        ("172", "72", 0),
        ("no idea", "0", 0),
        ("9" * 5000, "9", 0),
        ("7", "", None),
        ("7", float("nan"), None),
        *((said, "1e-06", said == "0.000001") for said in ("0.000001", "6", "-6")),
        *((said, "1 200", said == "1200") for said in ("1200", "200")),
        ("Either 11 or 13.", "13", 0),
        ("11, maybe 13", "13", 0),
        ("13, or 13.0 if you like", "13", 1),
        ("Answer: 12\nThat took 3 steps.", "12", 1),
        (r"\boxed{12}, in 3 steps", "3", 0),
        (r"<think>It may be \boxed{12}, but", "12", 0),
        (r"\boxed{3\sqrt{7}}", "7", 0),
        (r"\boxed{2^3}", "3", 0),
        ("It is 25 cm^2.", "25", 1),
        ("7", ["7", "8"], 1),
        *((said, "['1' '2']", said == "2") for said in ("2", "12")),
        *(("Answer: She starts with 3 apples.\nShe buys 4.\nSo she has 7.", gold, gold == "7") for gold in "37"),
        *(("Answer: 18 (9 eggs at $2 each)", gold, gold == "18") for gold in ("18", "2")),
        *(("#### 72 clips in 2 months", gold, gold == "72") for gold in ("72", "2")),
        ("Answer: She has 12 apples left.\nShe ate 3.", "12", 1),
        ("Answer: 9 eggs at $2 each is $18", "18", 1),
        ("Answer: 11 (or maybe 13)", "11", 0),
        *((said, "3", 0) for said in (r"\boxed{3x}", r"\boxed{\pm 3}", r"\boxed{3!}", "3 million", "3\xbd")),
        ("3 million", "3000000", 1),
        ("2\xbd", 2.5, 1),
        ("Rs 1,00,000", "100000", 1),
        ("between 11 and 13", "13", 0),
        ("It is 7<|reserved_special_token_12|>", "7", 1),
        ("0.1", numpy.float32(0.1), 1),
        ("7", pandas.NA, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_number(completion, answer, expected):
    assert final_number(completion, answer) == expected


@needs_shared("gsm8k")
def test_every_gsm8k_answer_is_read_as_its_marked_number():
    for line in (SHARED / "gsm8k/train.jsonl").read_text().splitlines():
        answer = json.loads(line)["answer"]
        number = int(answer.split("####")[1].replace(",", ""))
        assert (final_number(f"So {number}.", answer), final_number(f"So {number + 1}.", answer)) == (1, 0)


def spellings(number):
    grouped, sign, ratio = f"{number:,f}", "-" * (number < 0), abs(Fraction(number))
    return [
        *(f"{number:f}", f"{number:e}", f"{number:E}", f"{number:f}".replace("-", "\N{MINUS SIGN}")),
        *(grouped.replace(",", gap) for gap in (",", " ", "{,}", r",\!", r"\,", "\N{NO-BREAK SPACE}")),
        f"{sign}${abs(number):,f}",
        f"{sign}{ratio.numerator}/{ratio.denominator}",
        rf"{sign}\frac{{{ratio.numerator}}}{{{ratio.denominator}}}",
        f"{number:e}".replace("e", r" \times 10^{") + "}",
    ]


@seeded
@given(decimals)
def test_every_spelling_of_a_number_reads_as_it_alone_and_in_a_sentence(number):
    for text in spellings(number):
        assert parse_number(text) == stated_number(Answer(f"After 2 steps, it comes to {text} in all.")) == number


@seeded
@given(decimals, decimals, st.sampled_from([" or ", ", or maybe ", "; ", " / ", ", "]))
def test_two_numbers_are_never_one_answer(first, second, between):
    text = f"{first:f}{between}{second:f}"
    assert parse_number(text) is None
    assert stated_number(Answer(text)) == (first if first == second else None)


@seeded
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_stored_float_is_the_number_that_python_prints(number):
    assert final_number(repr(number), number) == final_number(repr(number), repr(number)) == 1


@seeded
@given(st.text("0123456789 ,.-+/eE$%{}\\^x", max_size=12))
def test_any_text_is_read_as_python_reads_it_or_not_at_all(text):
    number = parse_number(text)
    assert number is None or stated_number(Answer(text)) == number
    try:
        plain = Decimal(text)
    except ArithmeticError:
        return
    assert number is None or number == plain
