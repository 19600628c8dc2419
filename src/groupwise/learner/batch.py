"""A rank's rows of a batch as tensors, and its minibatches."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from groupwise.engine.vllm.teacher import TeacherScores
from groupwise.model.policy import Row
from groupwise.objective.objective import Objective
from groupwise.types import FORCED, Collected, Example, Images, Metrics, Share, Support

# A checkpoint's keys, which must never change, and the fields that they are read into.
_STORED = {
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

    It holds only this rank's rows, which may be none, and `len` counts those of all ranks.
    Tensors are (rows, most trained tokens in a row), on the CPU. Tokens that are only attended to have no column.
    """

    rows: list[Row]
    share: Share
    trained: Tensor  # the tokens that the masking strategy picks
    mask: Tensor  # those of them that are in the loss
    sampling_logps: Tensor
    old_logps: Tensor  # NaN in a row until it is known, and then fixed
    advantages: Tensor  # (rows,), or per token; NaN until the batch is scored
    turn_ids: Tensor
    turn_rewards: list[tuple[float | None, ...]]
    routes: list[tuple[bytes, ...]]
    supports: list[tuple[Support, ...]]  # of each row's trained tokens, or nothing if none is narrowed
    ref_logps: Tensor | None = None
    # A checkpoint holds neither, since the teacher gives them again.
    teacher_logps: Tensor | None = None
    teacher_scores: list[TeacherScores] | None = None  # a server's, for each row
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
        logps = _table([torch.tensor(each.logps, dtype=torch.float64) for each in examples], torch.float64, 0)
        turn_ids = _table([torch.tensor(each.turn_ids) for each in examples], torch.long, -1)
        forced = torch.tensor([FORCED in each.supports for each in examples], dtype=torch.bool)[:, None]  # all through
        return cls(
            rows=[_row(each, whole) for each in examples],
            share=collected.share,
            trained=turn_ids >= 0,
            mask=objective.loss_mask(turn_ids >= 0, torch.tensor([each.truncated for each in examples])) & ~forced,
            sampling_logps=logps,
            old_logps=torch.full_like(logps, torch.nan),
            advantages=torch.full((len(examples),), torch.nan),
            turn_ids=turn_ids,
            turn_rewards=[each.turn_rewards for each in examples],
            routes=[each.routes for each in examples],
            supports=[tuple(b"" if one == FORCED else one for one in each.supports) for each in examples],
            temperature=collected.temperature or temperature,
            is_supervised=not collected.scores.by_reward and collected.advantages is None,
            metrics=dict(collected.metrics),
            logged=collected.scores.metrics,
            collected=collected,
        )

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint stores of this rank's rows. Equal pictures and supports are stored once."""
        images = {row.images for row in self.rows if row.images}
        rows = [(row.prompt, row.completion, row.chosen, row.images and str(row.images.key)) for row in self.rows]
        by_key = {str(each.key): (each.places, each.inputs) for each in sorted(images, key=lambda each: each.key)}
        numbers: dict[Support, int] = {}
        supports = [[numbers.setdefault(each, len(numbers)) for each in row] for row in self.supports]
        state = {key: getattr(self, name) for key, name in _STORED.items()} | {"rows": rows, "images": by_key}
        state |= {"starts": [row.starts for row in self.rows]} if any(row.starts for row in self.rows) else {}
        return state | ({"supports": supports, "sets": list(numbers)} if numbers else {})

    @classmethod
    def from_states(cls, parts: Iterable[tuple[dict[str, Any], list[int]]], share: Share) -> "Batch":
        """Joins some rows of each of several stored states. They come in the order of `share`."""
        rows, fields = list[Row](), {key: list[Any]() for key in _STORED}
        supports: list[tuple[Support, ...]] = []
        for state, chosen in parts:
            sets, numbers = state.get("sets"), state.get("supports")
            supports += (tuple(sets[each] for each in numbers[n]) if sets and numbers else () for n in chosen)
            images = {key: Images(int(key), places, inputs) for key, (places, inputs) in state["images"].items()}
            for n in chosen:
                *tokens, key = state["rows"][n]
                rows.append(Row._make([*tokens, images.get(key), (), state["starts"][n] if "starts" in state else ()]))
            for key, pieces in fields.items():
                values = state[key]
                pieces.append(values[chosen] if torch.is_tensor(values) else values and [values[n] for n in chosen])
        joined = {name: _joined(fields[key], -(key == "turn_ids")) for key, name in _STORED.items()}
        return cls(rows, share, supports=supports, **joined)

    def __len__(self) -> int:
        return self.share.total

    def __repr__(self) -> str:
        where = "" if self.share.exchange is None else f", {len(self.rows)} of them on this rank"
        return f"<Batch of {len(self)} sequences{where} with {int(self.mask.sum()):,} trained tokens>"

    @property
    def group_ids(self) -> list[int]:
        return self.share.own(self.share.group_ids)

    @property
    def own_rows(self) -> list[int]:
        return list(range(len(self.rows)))

    @property
    def whole(self) -> "Minibatch":
        return Minibatch(self, list(range(len(self))))

    def live(self, rows: Iterable[int]) -> list[int]:
        """Returns those of `rows` that have a token in the loss."""
        return [row for row in rows if self.mask[row].any()]

    def updates(self, shares: int, passes: int) -> list[list[int]]:
        """Returns the places of each minibatch. They are consecutive, so a group stays whole if the counts allow."""
        parts = torch.arange(len(self)).tensor_split(min(shares, len(self)))
        return [part.tolist() for part in parts] * passes


@dataclass(frozen=True, slots=True)
class Minibatch:
    """Some of a batch's rows."""

    batch: Batch
    places: list[int] = field(repr=False)  # among the rows of all ranks

    def __len__(self) -> int:
        return len(self.places)

    @property
    def own_rows(self) -> list[int]:
        """The rows of the batch on this rank that belong to it."""
        places = set(self.places)
        return [row for row, place in enumerate(self.batch.share.places) if place in places]


def _table(rows: list[Tensor], dtype: torch.dtype, padding: float) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=padding) if rows else torch.zeros(0, 1, dtype=dtype)


def _joined(pieces: list[Any], padding: int) -> Any:
    """Concatenates the rows of lists or tensors. Tables are padded to one width."""
    if not torch.is_tensor(first := pieces[0]):
        return None if first is None else [row for piece in pieces for row in piece]
    if first.ndim == 2:
        width = max(piece.shape[1] for piece in pieces)
        pieces = [pad(piece, (0, width - piece.shape[1]), value=padding) for piece in pieces]
    return torch.cat(pieces)


def _row(example: Example, whole: bool) -> Row:
    end = example.trained[-1] + 1
    start = min(example.prompt_length, end - 1)
    # A row's last token is never an input, so a whole one gets a filler.
    completion = (*example.token_ids[start:], 0) if whole else example.token_ids[start:end]
    row = Row.of(example.token_ids[:start], example.images, completion, example.trained)
    return row._replace(starts=tuple(each for each in example.starts if each < end))
