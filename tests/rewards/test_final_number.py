import json

import numpy
import pytest

from groupwise.rewards import final_number
from tests.shared import SHARED, needs_shared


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
        ("1,2,3", "3", 1),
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
        ("7", "seven", None),
        ("7", ["7", "8"], 1),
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
