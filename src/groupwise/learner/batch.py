"""A batch as tensors, and how it is shared out among updates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from groupwise.model.policy import Row
from groupwise.model.prefix_tree import PrefixTree
from groupwise.objective.objective import Objective
from groupwise.types import Example, Images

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


@dataclass(slots=True)
class Batch:
    """Tensors are (rows, most trained tokens in a row), on the CPU. Tokens that are only attended to have no column."""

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

    @classmethod
    def of(cls, examples: Sequence[Example], group_ids: list[int], objective: Objective, *, whole: bool) -> "Batch":
        """With `whole`, every token is computed, also those after the last trained one."""
        logps = pad_sequence([torch.tensor(each.logps, dtype=torch.float64) for each in examples], batch_first=True)
        turn_ids = pad_sequence([torch.tensor(each.turn_ids) for each in examples], batch_first=True, padding_value=-1)
        return cls(
            rows=[_row(each, whole) for each in examples],
            group_ids=group_ids,
            trained=turn_ids >= 0,
            mask=objective.loss_mask(turn_ids >= 0, torch.tensor([each.truncated for each in examples])),
            sampling_logps=logps,
            old_logps=torch.full_like(logps, torch.nan),
            advantages=torch.full((len(examples),), torch.nan),
            turn_ids=turn_ids,
            turn_rewards=[each.turn_rewards for each in examples],
            routes=[each.routes for each in examples],
        )

    def state(self) -> dict[str, Any]:
        """For a checkpoint. A group's pictures are kept once."""
        images = {row.images for row in self.rows if row.images}
        rows = [(row.prompt, row.completion, row.chosen, row.images and str(row.images.key)) for row in self.rows]
        by_key = {str(each.key): (each.places, each.inputs) for each in sorted(images, key=lambda each: each.key)}
        return {key: getattr(self, name) for key, name in _STORED.items()} | {"rows": rows, "images": by_key}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Batch":
        images = {key: Images(int(key), places, inputs) for key, (places, inputs) in state["images"].items()}
        rows = [Row(prompt, completion, chosen, images.get(key)) for prompt, completion, chosen, key in state["rows"]]
        return cls(rows, **{name: state[key] for key, name in _STORED.items()})

    def live(self, rows: Sequence[int]) -> list[int]:
        return [row for row in rows if self.mask[row].any()]

    def one_for_each_context(self, values: Tensor, rows: Sequence[int], *, and_token: bool = False) -> Tensor:
        """`values`, made equal wherever `rows` score a token, or the same token, after the same tokens."""
        tree = PrefixTree.of([self.rows[row].prompt + self.rows[row].completion for row in rows])
        nodes = tree.scoring_nodes([[place + and_token for place in self.rows[row].scored] for row in rows])
        chosen = torch.zeros_like(self.trained)
        chosen[rows] = self.trained[rows]
        by_node = values.new_zeros(len(tree)).scatter_reduce(0, nodes, values[chosen], "amax", include_self=False)
        return values.masked_scatter(chosen, by_node[nodes])

    def updates(self, shares: int, passes: int) -> list[list[int]]:
        """The rows of each update. Shares are consecutive, so a group stays whole wherever the counts allow."""
        parts = torch.arange(len(self.rows)).tensor_split(min(shares, len(self.rows)))
        return [part.tolist() for part in parts] * passes


def _row(example: Example, whole: bool) -> Row:
    end = example.trained[-1] + 1
    start = min(example.prompt_length, end - 1)
    # A row's last token is never an input, so a whole one gets a filler.
    completion = (*example.token_ids[start:], 0) if whole else example.token_ids[start:end]
    return Row.of(example.token_ids[:start], example.images, completion, example.trained)
