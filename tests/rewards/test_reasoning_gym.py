"""The adapter, against the real package."""

import json

import pytest
import reasoning_gym

from groupwise import GroupwiseError, ReasoningGym
from tests.chats import chat_trainer


def correct(gym, row, completion):
    return gym.correct(completion, row["task"], row["entry"])


def test_partial_credit_counts_for_nothing():
    gym = ReasoningGym("leg_counting", test_size=1)
    (row,), theirs = gym.test, reasoning_gym.create_dataset("leg_counting")
    padded = f"{row['answer']} or 5 or 6"
    assert theirs.score_answer(padded, row["entry"]) > 0
    texts = (row["answer"], f"Let me see. <answer>{row['answer']}</answer>", padded, "")
    assert [correct(gym, row, text) for text in texts] == [1, 1, 0, 0]


def test_another_right_answer_is_right():
    gym = ReasoningGym("countdown", test_size=1)
    assert correct(gym, gym.test[0], f"({gym.test[0]['answer']})") == 1


def test_no_test_question_is_trained_on_under_any_seed():
    options = {"min_terms": 2, "max_terms": 2, "max_digits": 1, "train_size": 300, "test_size": 30}
    gym = ReasoningGym("chain_sum", **options)
    assert not {row["prompt"] for row in gym.train} & {row["prompt"] for row in gym.test}
    assert 100 < len(gym.train) < 300
    first, second = ({row["prompt"] for row in ReasoningGym("leg_counting", seed=seed).test} for seed in (0, 1))
    assert not first & second


@pytest.mark.parametrize(
    "task",
    ["countdown", "puzzle24", "n_queens", "spiral_matrix", "binary_matrix", "string_insertion", "simple_integration"],
)
def test_a_scorer_that_evaluates_gets_no_code(tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    gym, code = ReasoningGym(task, test_size=1), "open('ran','w')"
    for text in (code, repr(code), f"[{code}]", repr([code]), f"S({code!r})"):
        assert correct(gym, gym.test[0], text) == 0
    assert list(tmp_path.iterdir()) == []


def test_a_task_is_data_and_reward(tmp_path):
    gym = ReasoningGym("chain_sum", train_size=4, test_size=2)
    trainer = chat_trainer(gym.train, gym.correct, config={"max_new_tokens": 3, "output_dir": tmp_path})
    assert trainer.train()[0]["completions/unscored"] == 0
    assert json.loads((tmp_path / "rollouts.jsonl").read_text())["prompt"] in [row["prompt"] for row in gym.train]
    assert trainer.evaluate(gym.test)["prompts"] == 2


def test_a_mistake_is_named():
    with pytest.raises(GroupwiseError, match="Did you mean 'leg_counting'"):
        ReasoningGym("leg_count")
    with pytest.raises(GroupwiseError, match="refuses these options.*legs"):
        ReasoningGym("leg_counting", legs=3)


# These tasks give no answer of their own.
SOLVED = {
    "boxnet": (
        {"initial_state": {"0.5_0.5": ["box_red", "target_red"]}},
        '[{"Agent[0.5, 0.5]": "move(box_red, target_red)"}]',
    ),
    "rush_hour": ({"board_config": "o" * 12 + "AAoooo" + "o" * 18}, "A+4"),
}
EXAMPLES = ("possible_answer", "example_answer", "example_correct_answer")


@pytest.mark.parametrize("task", sorted(set(reasoning_gym.factory.DATASETS) - {"composite"}))
def test_every_task_pays_a_right_answer_and_no_junk(task):
    gym = ReasoningGym(task, test_size=2)
    for row in gym.test:
        right, metadata = row["answer"], row["entry"]["metadata"]
        if task in SOLVED:
            metadata.update(SOLVED[task][0])
            right = SOLVED[task][1]
        elif right is None:
            right = next(metadata[key] for key in EXAMPLES if key in metadata)
        right = right if isinstance(right, str) else json.dumps(right)
        assert correct(gym, row, f"<answer>{right}</answer>") == 1
        assert row["answer"] is None or gym._is_right(right.strip(), row["entry"])  # and not only as the same text
        junk = {"banana", "", "[]", "{}", "None", "-987654", "banana 7 ?!", f"<think>{right}"} - {right}
        assert [text for text in junk if correct(gym, row, text)] == []


def test_bold_and_a_full_stop_around_a_marked_answer_are_passed_over():
    gym = ReasoningGym("spell_backward", test_size=1)
    (row,) = gym.test
    assert [correct(gym, row, frame.format(row["answer"])) for frame in ("**Answer: {}**", "Answer: {}.")] == [1, 1]
