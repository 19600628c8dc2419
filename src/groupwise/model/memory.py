"""The token budget: the one number that bounds the memory of micro-batches."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

from groupwise.errors import GroupwiseError, warn
from groupwise.model.policy import Policy, Row, TreePolicy
from groupwise.model.precision import Precision
from groupwise.model.sizes import ModelSizes
from groupwise.runtime.device import is_out_of_memory

Result = TypeVar("Result")

_CHECKPOINTING_COST = 1 / 3  # a second forward pass, beside a forward and a backward
# A larger micro-batch is no faster on the CPU kernels, so it must spare this share of the tokens to be used.
_ENOUGH_FOR_A_CPU, _WORTH_THE_MEMORY = 1280, 0.05


class MicroBatch(NamedTuple):
    """The indices of the rows in one forward and backward pass, and how much activation checkpointing it gets."""

    rows: list[int]
    checkpointed: float  # the fraction of the layers


class TokenBudget:
    """A limit on activation memory, counted in tokens, which plans micro-batches and shrinks when out of memory.

    `tokens` is how many tokens' activations may be kept at once.
    """

    def __init__(self, policy: Policy, tokens: int) -> None:
        self._policy, self.tokens = policy, tokens
        _, self._checkpointing_gain = ModelSizes.of(policy.model).activations(
            Precision(policy.bf16, policy.model.dtype),
            on_the_tree=isinstance(policy, TreePolicy),
            on_cpu_kernels=policy.is_on_cpu_kernels,
        )

    @property
    def checkpointed_tokens(self) -> int:
        """Returns how many tokens fit in the same memory with every layer checkpointed, or with no gradient."""
        return int(self.tokens * self._checkpointing_gain)

    def micro_batches(self, rows: Sequence[Row], checkpointing: bool | None) -> list[MicroBatch]:
        """Splits rows into micro-batches that fit the budget.

        If `checkpointing` is None, it picks the cheapest plan: splitting recomputes prompts, and activation
        checkpointing recomputes layers.
        """
        policy = self._policy
        if checkpointing is not None:
            return [MicroBatch(part, checkpointing) for part in policy.split(rows, self.tokens)]

        def planned(limit: int) -> tuple[float, list[MicroBatch]]:
            parts = policy.split(rows, min(limit, self.checkpointed_tokens))
            sizes = [policy.computed_tokens([rows[row] for row in part]) for part in parts]
            shares = [self._share_to_checkpoint(size) for size in sizes]
            cost = sum(size * (1 + share * _CHECKPOINTING_COST) for size, share in zip(sizes, shares, strict=True))
            return cost, list(map(MicroBatch, parts, shares))

        groups = (list(group) for _, group in groupby(sorted(rows), lambda row: row.prompt))
        largest_group = max(map(policy.computed_tokens, groups), default=0)
        limits = (self.tokens, max(largest_group, self.tokens), self.checkpointed_tokens)
        cost, parts = min(map(planned, limits), key=lambda plan: plan[0])
        limit = _ENOUGH_FOR_A_CPU
        while policy.is_on_cpu_kernels and limit < self.tokens:
            small_cost, small = planned(limit)
            if small_cost <= cost * (1 + _WORTH_THE_MEMORY):
                return small
            limit += limit // 4
        return parts

    def _share_to_checkpoint(self, tokens: int) -> float:
        """Returns the smallest fraction of the layers to checkpoint for a micro-batch of `tokens` to fit."""
        if tokens <= self.tokens:
            return 0
        if tokens >= self.checkpointed_tokens:
            return 1
        layers = max(len(self._policy.layers), 1)
        return math.ceil(layers * (1 - self.tokens / tokens) / (1 - 1 / self._checkpointing_gain)) / layers

    def retry_on_oom(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, halving the budget and retrying whenever it runs out of memory.

        A failed attempt must leave no side effects.
        """
        before = self.tokens
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.tokens == 1:
                    self.tokens = before
                    raise GroupwiseError(
                        "Out of memory with one completion at a time. Lower max_new_tokens or max_prompt_length, "
                        "or use a smaller model."
                    ) from error
            # Outside the except block, the failed attempt's tensors have been freed.
            self.tokens //= 2
            warn(f"Out of memory: repeating the step with token_budget={self.tokens}. The update is the same.")
