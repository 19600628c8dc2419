"""The built-in rewards read a completion's final answer, and a row's gold answer, by the same rules."""

import json
from itertools import product

import numpy
import pytest

from groupwise import GroupwiseError
from groupwise.rewards import exact_match, final_number, math_equal, multiple_choice, think_format
from tests.chats import chat, chat_trainer, follow_scripts
from tests.tiny import tiny_trainer

CHECKERS = (exact_match, final_number, math_equal)
REASONINGS = {
    "Qwen": ("<think>\n", "\n</think>\n\n"),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "Gemma 4": ("<|channel>thought\n", "<channel|>"),
    "Mistral": ("[THINK]", "[/THINK]"),
}
CHOICES = ["Rome", "Paris", "7", "Oslo"]


def marked(answer):
    endings = [f"<answer>{answer}</answer>", rf"So $\boxed{{{answer}}}$.", f"Answer: {answer}", f"#### {answer}"]
    return [f"Take $k=2$.\n{ending}" for ending in (*endings, f"**Final Answer:** {answer}")]


def layouts(answer):
    record = {"style": "rule", "ground_truth": answer}
    return [
        answer,
        record,
        json.dumps(record),
        [answer],
        str([answer]),
        json.dumps([answer]),
        f"<answer>{answer}</answer>",
    ]


@pytest.mark.parametrize("reward", CHECKERS)
def test_every_marker_and_layout_pays_the_right_answer_alone(reward):
    for right, wrong, gold in product(marked("12"), marked("2"), [*layouts("12"), numpy.array([12]), *marked("12")]):
        assert (reward(right, gold), reward(wrong, gold)) == (1, 0)


@pytest.mark.parametrize("model", REASONINGS)
def test_only_what_follows_the_reasoning_counts(model):
    opening, closing = REASONINGS[model]
    thought = r"It may be \boxed{11}, but"
    for reward in CHECKERS:
        assert [reward(f"{opening}{thought}{closing}12", gold) for gold in ("12", "11")] == [1, 0]
        assert reward(f"{opening}{thought}", "11") == reward(thought, "11", think_prefilled=True) == 0
    assert [think_format(f"{opening}{thought}{end}") for end in (f"{closing}12", closing, "")] == [1, 0, 0]


@pytest.mark.parametrize(("template", "want"), [("prefills think", [1, 1, 0, 0]), ("plain", [0, 1, 0, 1])])
def test_a_run_knows_whether_its_template_opened_the_reasoning(monkeypatch, template, want):
    got = []
    for script in ("hm</think>12", "hm, 12"):
        follow_scripts(monkeypatch, [script])
        trainer = chat_trainer([{"prompt": chat("q"), "answer": 12}], [think_format, final_number], template=template)
        (step,) = trainer.train()
        got += [step["rewards/think_format/mean"], step["rewards/final_number/mean"]]
    assert got == want


@pytest.mark.parametrize(
    ("reward", "columns", "message"),
    [
        *((final_number, {"answer": gold}, "one number") for gold in ("2,5", "(3.25)", "seven", "3 or 4", "x = 2y")),
        *((reward, {"answer": "#DIV/0!"}, "Correct the row") for reward in (*CHECKERS, multiple_choice)),
        *((reward, {"answer": {"result": 1, "steps": 2}}, "ground_truth") for reward in CHECKERS),
        *((reward, {"answer": 1, "choices": CHOICES}, "Use multiple_choice") for reward in CHECKERS),
        (exact_match, {"answer": "1", "choices": str(CHOICES)}, "Use multiple_choice"),
        (exact_match, {"answer": "['a', 'b']"}, "Store a real list"),
        (math_equal, {"answer": "She first buys two and then sells one, which leaves 1"}, "Mark the result"),
        *((multiple_choice, {"answer": gold, "choices": CHOICES}, "index from 0") for gold in (4, "E", "Lima")),
        (multiple_choice, {"answer": 1}, "'choices' column"),
    ],
)
def test_a_gold_answer_that_cannot_be_read_is_refused_at_the_start_with_its_row(reward, columns, message):
    rows = [{"prompt": "a", "answer": ""}] * 20 + [{"prompt": "b", **columns}]
    with pytest.raises(GroupwiseError, match=rf"[Rr]ow 21\b.*{message}"):
        tiny_trainer(data=rows, rewards=reward)


@pytest.mark.parametrize("gold", ["B", "b", "(B)", 1, "1", 1.0, "Paris", "<answer>B</answer>"])
def test_multiple_choice_pays_one_choice_by_its_letter_or_text(gold):
    right = ["B", "(b)", "B) Paris", "paris.", "A is tempting, but the answer is B.", "I pick **B**", *marked("B")]
    wrong = ["A", "1", "A or B", "The answer is B or C", "A) Rome\nB) Paris", "B, C", "It is not B", "<think>B", ""]
    wrong += ["Not B", "B is wrong.", "B) Rome"]
    assert [said for said in right + wrong if multiple_choice(said, gold, CHOICES)] == right


def test_multiple_choice_without_choices_and_with_their_own_labels():
    assert [multiple_choice("Answer: C", gold) for gold in ("C", "D", "")] == [1, 0, None]
    as_in_arc = {"label": ["1", "2", "3"], "text": ["x", "y", "z"]}
    assert [multiple_choice(said, "2", as_in_arc) for said in "ABC"] == [0, 1, 0]
