"""Epochs, remainders, streams and prompts that are too long."""

import pytest
from datasets import Dataset

from groupwise import GroupwiseWarning, Source
from tests.runs import untimed
from tests.tiny import rows, tiny_model, tiny_trainer


def batches(data, **config):
    """The row numbers of each batch, and the history."""
    seen = []

    def note(completions, number):
        assert number == [n for n in number[::2] for _ in range(2)]  # whole groups
        seen.append(number[::2])
        return list(map(len, completions))

    defaults = {"prompts_per_batch": 16, "group_size": 2, "max_new_tokens": 2, "check_rewards": False}
    return seen, tiny_trainer(data=data, rewards=note, **defaults | config).train()


def test_the_remainder_of_an_epoch_starts_the_next_batch():
    seen, history = batches(rows(30), shuffle_dataset=False)
    assert seen == [list(range(16)), [*range(16, 30), 0, 1]]
    assert [step["epoch"] for step in history] == [16 / 30, 32 / 30]


def test_each_epoch_has_every_prompt_once_in_a_new_order():
    seen, _ = batches(rows(30), steps=4)
    order = [number for batch in seen for number in batch]
    assert sorted(order[:30]) == sorted(order[30:60]) == list(range(30))
    assert len({tuple(order[:30]), tuple(order[30:60]), tuple(range(30))}) == 3
    assert batches(rows(30), seed=1)[0] != seen[:2]


def test_fewer_prompts_than_a_batch_repeat_within_it():
    seen, history = batches(rows(3), shuffle_dataset=False, steps=1)
    assert seen == [[0, 1, 2] * 5 + [0]]
    assert history[0]["grad_norm"] > 0


def test_a_stream_that_runs_out_gives_a_short_batch_and_ends_the_run():
    with pytest.warns(GroupwiseWarning, match="ran out after 2 of 5 steps"):
        seen, _ = batches(iter(rows(17)), steps=5)
    assert seen == [list(range(16)), [16]]


def test_a_stream_that_can_be_read_again_starts_over():
    class Stream:
        def __iter__(self):
            return iter(rows(10))

    assert batches(Stream())[0][1] == [6, 7, 8, 9, *range(10), 0, 1]


class Repeatable:
    def __iter__(self):
        return iter(rows(16))


@pytest.mark.parametrize(
    "stream", [Repeatable(), Dataset.from_list(rows(16)).to_iterable_dataset(2)], ids=["own", "hub"]
)
def test_a_shuffled_stream_has_a_new_order_in_each_epoch_and_resumes(stream, tmp_path):
    seen, _ = batches(stream, shuffle_dataset=True, steps=3)
    assert [sorted(epoch) for epoch in seen] == [list(range(16))] * 3
    assert len({*map(tuple, seen), tuple(range(16))}) == 4
    options = {"shuffle_dataset": True, "output_dir": tmp_path, "lr_scheduler_type": "constant"}
    assert batches(stream, steps=2, **options)[0] + batches(stream, steps=3, **options)[0] == seen


def test_a_run_with_long_prompts_resumes_at_its_place_in_a_later_epoch(tmp_path):
    options = {"prompts_per_batch": 5, "max_prompt_length": 8, "lr_scheduler_type": "constant"}
    data = [Source(rows(9), weight=2), Source(Repeatable())]
    with pytest.warns(GroupwiseWarning, match="too long"):
        seen, history = batches(data, steps=5, **options)
        parts = [batches(data, steps=steps, output_dir=tmp_path, **options) for steps in (3, 5)]
    assert (parts[0][0] + parts[1][0], untimed(parts[1][1])) == (seen, untimed(history))


@pytest.mark.parametrize(
    "limit", [{"max_prompt_length": 8}, {"model": tiny_model(max_position_embeddings=10)}], ids=["option", "context"]
)
@pytest.mark.parametrize("container", [list, iter])
def test_long_prompts_are_skipped_and_counted_never_cut(limit, container):
    with pytest.warns(GroupwiseWarning, match="too long.*may have 8 tokens"):
        seen, history = batches(container(rows(6)), prompts_per_batch=4, steps=1, shuffle_dataset=False, **limit)
    assert (seen, history[0]["prompts/too_long"]) == ([[0, 1, 4, 5]], 2)
