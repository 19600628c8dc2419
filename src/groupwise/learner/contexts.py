"""Makes a value equal for all tokens that follow the same context.

A group's first tokens tie in entropy. Micro-batches and ranks round differently, and that must not decide which of them
pass a filter.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from groupwise.learner.batch import Batch
from groupwise.model.prefix_tree import PrefixTree


class _Sequence(NamedTuple):
    """A row, or one of its branches."""

    row: int
    column: int  # of its first scored token
    tokens: tuple[int, ...]
    ends: list[int]  # of each scored token's context


def one_for_each_context(batch: Batch, values: Tensor, rows: Sequence[int], *, and_token: bool = False) -> Tensor:
    """Returns `values`, made equal wherever the ranks' `rows` score a token, or the same token, after the same tokens.

    Each gets the largest of them.
    """
    sequences = []
    for row in rows:
        column = 0
        for branch in batch.rows[row].branches:
            ends = [place + and_token for place in branch.scored]
            sequences.append(_Sequence(row, column, branch.prompt + branch.completion, ends))
            column += len(ends)
    values = values.clone()
    if rows:
        tree, chosen = PrefixTree.of([each.tokens for each in sequences]), torch.zeros_like(batch.trained)
        nodes, chosen[rows] = tree.scoring_nodes([each.ends for each in sequences]), batch.trained[rows]
        by_node = values.new_zeros(len(tree)).scatter_reduce(0, nodes, values[chosen], "amax", include_self=False)
        values.masked_scatter_(chosen, by_node[nodes])
    if batch.share.exchange is not None:
        _agree_across_ranks(batch, values, sequences)
    return values


def _agree_across_ranks(batch: Batch, values: Tensor, sequences: list[_Sequence]) -> None:
    """Exchanges the values of contexts that several ranks have, as when a prompt comes twice in a batch.

    Contexts go by their hash. Each round covers twice as many tokens as the last, and only the rows that have met
    another rank's so far. With distinct prompts, one value for each row is all that is sent.
    """
    latest = dict.fromkeys((each[:2] for each in sequences), 0)  # the hash of each one's last context
    for start in (2**power - 1 for power in count()):
        own, cells = dict[int, float](), list[tuple[int, int, int]]()
        for row, first, tokens, ends in sequences:
            covered = values[row, first:][start : min(2 * start + 1, len(ends))]
            for place, value in enumerate(covered.tolist(), start):
                context = hash((latest[row, first], tokens[ends[place - 1] if place else 0 : ends[place]]))
                latest[row, first], own[context] = context, value
                cells.append((row, first + place, context))
        if not any(sent := batch.share.gather(own)):
            return
        found = defaultdict(list)
        for contexts in sent:
            for context in contexts.keys() & own.keys():
                found[context].append(contexts[context])
        for row, column, context in cells:
            if len(found[context]) > 1:
                values[row, column] = max(found[context])
        sequences = [each for each in sequences if len(found[latest[each[:2]]]) > 1]
