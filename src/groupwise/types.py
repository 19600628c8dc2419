"""The records that flow through a run.

    data: rows -> Prompt      sampling: Prompt -> Group of Rollouts      rewards: Groups -> Scores

A rollout, or a stored conversation, then becomes an Example: one row of the loss.

They hold facts, written once. Masks, advantages and metrics are derived from them and never edit them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import mean
from typing import Any, Literal

from groupwise.errors import GroupwiseError

Message = Mapping[str, Any]
Metrics = dict[str, float]
Span = tuple[int, int]  # start and stop
FinishReason = Literal["stop", "length", "turns", "timeout", "error"]  # the last three only for episodes
ToolOutcome = tuple[str, str | None]  # the tool's name, and what it raised
ENVIRONMENT = "environment"  # the name of an environment's rewards among the others


@dataclass(frozen=True, slots=True)
class Images:
    """A prompt's pictures, as its model's processor made them."""

    key: int  # negative; equal only for the same pictures after the same tokens
    places: tuple[int, ...] = field(compare=False)  # of the placeholder tokens
    inputs: Mapping[str, Any] = field(compare=False, repr=False)  # for the model, the prompt's input_ids among them

    def keyed(self, token_ids: Sequence[int]) -> tuple[int, ...]:
        """With the key for each placeholder, so that prompts with other pictures do not look alike."""
        places = set(self.places)
        return tuple(self.key if place in places else token for place, token in enumerate(token_ids))


@dataclass(frozen=True, slots=True)
class Prompt:
    source: str  # where its row came from, for messages: "train.jsonl, line 3"
    content: str | list[Message]  # as the row has it
    token_ids: tuple[int, ...]  # what sampler and trainer both see
    columns: Mapping[str, Any]  # the row's other fields, untouched
    messages: tuple[Message, ...] = ()  # those that `token_ids` render, the system prompt included; none for plain text
    pictures: tuple[Any, ...] = ()  # paths, bytes or PIL images
    images: Images | None = None  # once it is drawn. Until then `token_ids` has just one mark for each picture
    think_prefilled: bool = False  # it ends with a tag such as <think>. Set when it is scored
    tools: tuple[Mapping[str, Any], ...] = ()  # the schemas that its row lists, in place of the trainer's


@dataclass(frozen=True, slots=True)
class Turn:
    """The policy's part of an episode, between two replies."""

    span: Span  # of the rollout's tokens
    reward: float | None = None  # the environment's
    tool_calls: int = 0
    tool_failures: int = 0
    tool_outcomes: tuple[ToolOutcome, ...] = ()  # of the calls whose arguments were not rejected
    oversized_reply: str | None = None  # whose reply to it was, all by itself, longer than an episode may be


@dataclass(frozen=True, slots=True)
class Rollout:
    token_ids: tuple[int, ...]  # all after the prompt, stop tokens included; never encoded again from `text`
    logps: tuple[float, ...]  # of each token: after temperature, before the filters; NaN if the policy did not write it
    text: str  # of the last turn, for rewards and people: no stop token, nothing after a stop string
    finish_reason: FinishReason
    policy_version: int  # optimizer steps taken before it was sampled, or before its first token was
    turns: tuple[Turn, ...] = ()  # only for an episode
    messages: tuple[Message, ...] = ()  # an episode's turns and the replies to them
    routes: tuple[bytes, ...] = ()  # of a mixture of experts, for each token that it wrote: see model/moe.py
    versions: tuple[int, ...] = ()  # of each token that it wrote, if a server's weights could change on the way
    error: str | None = None  # why an episode failed

    @property
    def written(self) -> list[Span]:
        """The tokens that the policy wrote, turn by turn."""
        return [turn.span for turn in self.turns] or [(0, len(self.token_ids))]

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def oversized_reply(self) -> str | None:
        return self.turns[-1].oversized_reply if self.turns else None

    @property
    def failed(self) -> bool:
        """Through no fault of the policy's, as far as anyone can tell."""
        return self.finish_reason in ("timeout", "error")

    @property
    def environment_reward(self) -> float | None:
        rewards = [turn.reward for turn in self.turns if turn.reward is not None]
        return sum(rewards) if rewards else None


@dataclass(frozen=True, slots=True)
class Group:
    prompt: Prompt
    rollouts: tuple[Rollout, ...]


@dataclass(frozen=True, slots=True)
class Scores:
    """What the reward functions said. Every list has one entry a rollout, in the order of the groups."""

    by_reward: dict[str, list[float | None]]  # None: does not apply
    extras: dict[str, list[Any]] = field(default_factory=dict)  # from log_extra
    metrics: dict[str, float] = field(default_factory=dict)  # from log_metric
    failed: int = 0  # rollouts left unscored because a reward raised or hung
    first_error: str | None = None  # of those
    none_is_zero: bool = False  # beside another reward's score, as in TRL

    def rows(self) -> list[tuple[float | None, ...]]:
        return list(zip(*self.by_reward.values(), strict=True))

    def neutral_rows(self, group_ids: Sequence[int]) -> list[tuple[float | None, ...]]:
        """The rows for the advantages. Beside another reward's score, a None becomes its reward's mean in the group."""
        rows = self.rows()
        if self.none_is_zero or not any(None in row for row in rows):
            return rows
        known: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
        for group, row in zip(group_ids, rows, strict=True):
            for reward, score in enumerate(row):
                known[group, reward] += [] if score is None else [score]
        means = {key: mean(scores) for key, scores in known.items() if scores}  # exact, so that a tie stays one
        return [
            tuple(means.get((group, reward)) if score is None else score for reward, score in enumerate(row))
            if any(score is not None for score in row)
            else row
            for group, row in zip(group_ids, rows, strict=True)
        ]

    def beside(self, built_in: dict[str, float]) -> dict[str, float]:
        """The built-in metrics, and those that the rewards logged."""
        if taken := sorted(self.metrics.keys() & built_in.keys()):
            raise GroupwiseError(
                f"A reward calls log_metric({taken[0]!r}, ...), which is a built-in name. Use another."
            )
        return built_in | self.metrics


@dataclass(frozen=True, slots=True)
class Example:
    token_ids: tuple[int, ...]  # prompt and completion
    prompt_length: int
    trained: tuple[int, ...]  # places in `token_ids`, by the masking strategy
    logps: tuple[float, ...]  # the sampler's, of each trained token; NaN if it has none
    turn_ids: tuple[int, ...]  # of each trained token. What precedes a turn counts as its own
    turn_rewards: tuple[float | None, ...] = ()
    truncated: bool = False
    images: Images | None = None
    routes: tuple[bytes, ...] = ()  # of each trained token; empty for one that was not sampled


def find_column(row: Mapping[str, Any], name: str) -> str | None:
    """The row's own spelling of `name`: the exact one, or the only one that differs just in case or outer spaces."""
    if name in row:
        return name
    matches = [column for column in row if str(column).strip().lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None


MISSING: Any = object()


def find_field(row: Mapping[str, Any], name: str) -> Any:
    """The value of a column, or by a dotted name such as extra_info.tests.0 of a field inside one. Else MISSING."""
    if (column := find_column(row, name)) is not None:
        return row[column]
    value: Any = row
    for part in name.split("."):
        if isinstance(value, Mapping) and (key := find_column(value, part)) is not None:
            value = value[key]
        elif part.isdecimal() and len(part) < 10 and isinstance(value, list | tuple):
            value = value[int(part)] if int(part) < len(value) else MISSING
        else:
            return MISSING
    return value


def cells_of(rows: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    """`find_field` of each row, but quicker where they spell the column alike."""
    column, (outer, _, inner) = find_column(rows[0], name), name.partition(".")
    with suppress(LookupError, TypeError):
        if column is not None:
            return [row[column] for row in rows]
        if inner:
            return [row[outer][inner] for row in rows]
    return [find_field(row, name) for row in rows]


def as_scalar(value: Any) -> Any:
    """A NumPy or torch scalar as Python's own. Any other value is left as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@dataclass(frozen=True, slots=True)
class Collected:
    """A batch, sampled or stored."""

    examples: list[Example]
    group_ids: list[int]
    scores: Scores  # with no reward at all, the batch is supervised
    tokens: int
    consume: Callable[[], dict[str, float]]  # moves the data on, and returns the batch's metrics
    groups: Sequence[Group] = ()  # if it was sampled
    times: dict[str, float] = field(default_factory=dict)
