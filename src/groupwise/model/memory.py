"""The token budget: the one number that bounds the memory of micro-batches and of the sampler's cache."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

from groupwise.errors import GroupwiseError, warn
from groupwise.model.backbone import Speedup
from groupwise.model.policy import Policy, Row, TreePolicy
from groupwise.runtime.device import is_out_of_memory, working_memory

Result = TypeVar("Result")

_SMALLEST_DEFAULT = 512
_LARGEST_DEFAULT, _LARGEST_ON_MPS = 16384, 2048  # attention on MPS keeps tokens x tokens
_KEPT_WHEN_COMPILED = 0.6
_CHECKPOINTING_COST = 1 / 3  # a second forward pass, beside a forward and a backward


class MicroBatch(NamedTuple):
    rows: list[int]
    checkpointed: float  # the share of the layers


class TokenBudget:
    """`tokens` is how many tokens' activations may be kept at once."""

    def __init__(self, policy: Policy, tokens: int | None = None, shards: int = 1) -> None:
        self._policy, model = policy, policy.model
        # A rough count of the numbers that a token leaves behind, and of those that checkpointing leaves.
        config, layers = model.config.get_text_config(), max(len(policy.layers), 1)
        width = model.get_input_embeddings().weight.shape[1]
        inner = getattr(config, "intermediate_size", None)
        a_layer = 12 * width + 4 * (inner if isinstance(inner, int) else 4 * width)
        logits = 0 if isinstance(policy, TreePolicy) else 6 * config.vocab_size
        self._bytes_per_token = layers * a_layer * (3 if policy.bf16 else model.dtype.itemsize) + 4 * logits
        self._checkpointing_gain = max((layers * a_layer + logits) / (layers * width + 2 * a_layer + logits), 1)

        fitting = working_memory(model, shards) // self._bytes_per_token // 64 * 64
        largest = _LARGEST_ON_MPS if model.device.type == "mps" else _LARGEST_DEFAULT
        self.tokens = tokens or min(max(fitting, _SMALLEST_DEFAULT), largest)

    @property
    def bytes(self) -> int:
        """What a full micro-batch keeps."""
        compiled = isinstance(self._policy, TreePolicy) and Speedup.COMPILE in self._policy.speedups
        return int(self.tokens * self._bytes_per_token * (_KEPT_WHEN_COMPILED if compiled else 1))

    @property
    def passing_tokens(self) -> int:
        """How many fit in the same memory when they keep no activations."""
        return int(self.tokens * self._checkpointing_gain)

    def micro_batches(self, rows: Sequence[Row], checkpointing: bool | None) -> list[MicroBatch]:
        """With None, the cheapest way to fit: splitting repeats prompts, and checkpointing repeats layers."""
        policy = self._policy
        if checkpointing is not None:
            return [MicroBatch(part, checkpointing) for part in policy.split(rows, self.tokens)]

        def planned(limit: int) -> tuple[float, list[MicroBatch]]:
            parts = policy.split(rows, min(max(limit, self.tokens), self.passing_tokens))
            sizes = [policy.computed_tokens([rows[row] for row in part]) for part in parts]
            shares = [self._share_to_checkpoint(size) for size in sizes]
            cost = sum(size * (1 + share * _CHECKPOINTING_COST) for size, share in zip(sizes, shares, strict=True))
            return cost, list(map(MicroBatch, parts, shares))

        groups = (list(group) for _, group in groupby(sorted(rows), lambda row: row.prompt))
        largest_group = max(map(policy.computed_tokens, groups), default=0)
        return min(map(planned, (self.tokens, largest_group, self.passing_tokens)), key=lambda plan: plan[0])[1]

    def _share_to_checkpoint(self, tokens: int) -> float:
        if tokens <= self.tokens:
            return 0
        if tokens >= self.passing_tokens:
            return 1
        layers = max(len(self._policy.layers), 1)
        return math.ceil(layers * (1 - self.tokens / tokens) / (1 - 1 / self._checkpointing_gain)) / layers

    def within(self, work: Callable[[], Result]) -> Result:
        """Halves the budget until `work` fits in the device's memory. A failed attempt must leave no trace."""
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
            # Out here the failed attempt's tensors are free again.
            self.tokens //= 2
            warn(f"Out of memory: repeating the step with token_budget={self.tokens}. The update is the same.")
