"""A batch as tensors, and its minibatches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from groupwise.model.policy import Row
from groupwise.model.prefix_tree import PrefixTree
from groupwise.objective.objective import Objective
from groupwise.types import Collected, Example, Images, Metrics

# A checkpoint's keys, which must never change, and the fields that they are read into.
_STORED = {
    "group_ids": "group_ids",
    "trained": "trained",
    "mask": "mask",
    "sampling_logps": "sampling_logps",
    "old_logps": "old_logps",
    "advantages": "advantages",
    "turn_ids": "turn_ids",
    "turn_rewards": "turn_rewards",
    "routes": "routes",
    "ref_logps": "ref_logps",
}


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Batch:
    """Rollouts or conversations that are ready for `forward_backward`.

    Tensors are (rows, most trained tokens in a row), on the CPU. Tokens that are only attended to have no column.
    """

    rows: list[Row]
    group_ids: list[int]
    trained: Tensor  # the tokens that the masking strategy picks
    mask: Tensor  # those of them that are in the loss
    sampling_logps: Tensor
    old_logps: Tensor  # NaN in a row until it is known, and then fixed
    advantages: Tensor  # (rows,), or per token; NaN until the batch is scored
    turn_ids: Tensor
    turn_rewards: list[tuple[float | None, ...]]
    routes: list[tuple[bytes, ...]]
    ref_logps: Tensor | None = None
    temperature: float = 1.0  # of all its log-probs
    is_supervised: bool = False
    metrics: Metrics = field(default_factory=dict)  # of its rewards and lengths
    logged: Metrics = field(default_factory=dict)  # by the rewards
    collected: Collected | None = None  # what it was made from, unless a checkpoint held it
    objective: Objective | None = None  # that made its advantages, unless they were given
    is_recorded: bool = False  # in the run folder

    @classmethod
    def of(cls, collected: Collected, objective: Objective, temperature: float, *, whole: bool) -> "Batch":
        """Pads the examples into tensors. With `whole`, the tokens after the last trained one are computed too."""
        examples = collected.examples
        logps = pad_sequence([torch.tensor(each.logps, dtype=torch.float64) for each in examples], batch_first=True)
        turn_ids = pad_sequence([torch.tensor(each.turn_ids) for each in examples], batch_first=True, padding_value=-1)
        return cls(
            rows=[_row(each, whole) for each in examples],
            group_ids=collected.group_ids,
            trained=turn_ids >= 0,
            mask=objective.loss_mask(turn_ids >= 0, torch.tensor([each.truncated for each in examples])),
            sampling_logps=logps,
            old_logps=torch.full_like(logps, torch.nan),
            advantages=torch.full((len(examples),), torch.nan),
            turn_ids=turn_ids,
            turn_rewards=[each.turn_rewards for each in examples],
            routes=[each.routes for each in examples],
            temperature=collected.temperature or temperature,
            is_supervised=not collected.scores.by_reward and collected.advantages is None,
            metrics=dict(collected.metrics),
            logged=collected.scores.metrics,
            collected=collected,
        )

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint stores of it. A group's pictures are stored once."""
        images = {row.images for row in self.rows if row.images}
        rows = [(row.prompt, row.completion, row.chosen, row.images and str(row.images.key)) for row in self.rows]
        by_key = {str(each.key): (each.places, each.inputs) for each in sorted(images, key=lambda each: each.key)}
        return {key: getattr(self, name) for key, name in _STORED.items()} | {"rows": rows, "images": by_key}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Batch":
        images = {key: Images(int(key), places, inputs) for key, (places, inputs) in state["images"].items()}
        rows = [Row(prompt, completion, chosen, images.get(key)) for prompt, completion, chosen, key in state["rows"]]
        return cls(rows, **{name: state[key] for key, name in _STORED.items()})

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} sequences with {int(self.mask.sum()):,} trained tokens>"

    @property
    def whole(self) -> "Minibatch":
        return Minibatch(self, list(range(len(self))))

    def live(self, rows: Iterable[int]) -> list[int]:
        """Returns those of `rows` that have a token in the loss."""
        return [row for row in rows if self.mask[row].any()]

    def one_for_each_context(self, values: Tensor, rows: Sequence[int], *, and_token: bool = False) -> Tensor:
        """Returns `values`, made equal wherever `rows` score a token, or the same token, after the same tokens."""
        tree = PrefixTree.of([self.rows[row].prompt + self.rows[row].completion for row in rows])
        nodes = tree.scoring_nodes([[place + and_token for place in self.rows[row].scored] for row in rows])
        chosen = torch.zeros_like(self.trained)
        chosen[rows] = self.trained[rows]
        by_node = values.new_zeros(len(tree)).scatter_reduce(0, nodes, values[chosen], "amax", include_self=False)
        return values.masked_scatter(chosen, by_node[nodes])

    def updates(self, shares: int, passes: int) -> list[list[int]]:
        """Returns the rows of each minibatch. They are consecutive, so a group stays whole if the counts allow."""
        parts = torch.arange(len(self.rows)).tensor_split(min(shares, len(self.rows)))
        return [part.tolist() for part in parts] * passes


@dataclass(frozen=True, slots=True)
class Minibatch:
    """Some of a batch's rows."""

    batch: Batch
    rows: list[int] = field(repr=False)

    def __len__(self) -> int:
        return len(self.rows)


def _row(example: Example, whole: bool) -> Row:
    end = example.trained[-1] + 1
    start = min(example.prompt_length, end - 1)
    # A row's last token is never an input, so a whole one gets a filler.
    completion = (*example.token_ids[start:], 0) if whole else example.token_ids[start:end]
    return Row.of(example.token_ids[:start], example.images, completion, example.trained)
