"""The layout of the prefix tree, and how rows are shared out among micro-batches."""

from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from groupwise.model.policy import PlainPolicy, Row, TreePolicy
from groupwise.model.prefix_tree import PrefixTree

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
token_ids = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)


def test_a_small_tree():
    tree = PrefixTree.of([(7, 8, 2), (7, 9), (7, 8, 1), (7, 8), (3,)])
    assert tree.token_ids.tolist() == [3, 7, 8, 1, 2, 9]
    assert tree.positions.tolist() == [0, 0, 1, 2, 2, 1]
    assert [path.tolist() for path in tree.paths] == [[1, 2, 4], [1, 5], [1, 2, 3], [1, 2], [0]]


@seeded
@given(st.lists(token_ids, min_size=1, max_size=8))
def test_every_distinct_prefix_is_one_node(sequences):
    tree = PrefixTree.of(sequences)
    assert len(tree) == len({sequence[: n + 1] for sequence in sequences for n in range(len(sequence))})
    assert [tuple(tree.token_ids[path].tolist()) for path in tree.paths] == sequences


def long_sequences(random):
    sequences = [(0,)]
    for _ in range(10):
        stem = random.choice(sequences)
        sequences.append(
            stem[: random.randint(0, len(stem))] + tuple(random.choices(range(9), k=random.randint(1, 700)))
        )
    return sequences


def paths_in_view(tree, window):
    expected = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for path in tree.paths:
        for depth, node in enumerate(path):
            expected[node, path[max(0, depth + 1 - (window or len(path))) : depth + 1]] = True
    return expected


@pytest.mark.parametrize("window", [None, 1, 50])
def test_across_blocks_a_node_sees_its_own_path_and_nothing_else(window):
    tree = PrefixTree.of(long_sequences(Random(0)))
    seen = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for block in tree.blocks(128):
        seen[block.queries, block.keys] = tree.visible(block, window)
    assert torch.equal(seen, paths_in_view(tree, window))


def test_blocks_end_where_branches_do():
    tree = PrefixTree.of([(0,) * 90 + (member,) * 110 for member in (1, 2, 3)])
    assert [(block.queries.stop, len(block.keys)) for block in tree.blocks(128)] == [
        (128, 128),
        (200, 200),
        (310, 200),
        (420, 200),
    ]


@seeded
@given(st.lists(st.builds(Row.of, token_ids, st.none(), token_ids), max_size=12), st.integers(1, 30))
def test_micro_batches_hold_every_row_once_and_keep_to_the_budget(rows, budget):
    for policy, cost in (
        (TreePolicy(None, None), lambda inputs: len(PrefixTree.of(inputs))),
        (PlainPolicy(None), lambda inputs: len(inputs) * max(map(len, inputs))),
    ):
        parts = policy.split(rows, budget)
        assert sorted(row for part in parts for row in part) == list(range(len(rows)))
        assert all(len(part) == 1 or cost([rows[row].inputs for row in part]) <= budget for part in parts)
        assert not rows or policy.computed_tokens(rows) == cost([row.inputs for row in rows])


def test_a_group_is_split_only_if_it_does_not_fit_alone():
    rows = [Row((prompt,) * 10, (member, 0, 0)) for prompt in (1, 2) for member in range(4)]  # 18 tokens a group
    policy = TreePolicy(None, None)
    assert policy.split(rows, 36) == [list(range(8))]
    assert policy.split(rows, 35) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert policy.split(rows, 14) == [[0, 1], [2, 3], [4, 5], [6, 7]]
