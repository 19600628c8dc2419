"""The records that flow through a run.

    data: rows -> Prompt      engine: Prompt -> Group of Rollouts      rewards: Groups -> Scores

A rollout, or a stored conversation, then becomes an Example: one row of the loss. The learner gets them as Collected.

With several ranks, each holds only the groups that it has sampled. A Share says where they stand among all.

They hold facts, written once. Masks, advantages and metrics are derived from them and never edit them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean, mean
from typing import Any, Literal, NamedTuple, TypeVar

from groupwise.errors import GroupwiseError

Item = TypeVar("Item")
Message = Mapping[str, Any]
Metrics = dict[str, float]
Span = tuple[int, int]  # start and stop
FinishReason = Literal["stop", "length", "turns", "timeout", "error"]  # the last three only for episodes
ToolOutcome = tuple[str, str | None]  # the tool's name, and what it raised
ENVIRONMENT, AGENT = "environment", "agent"  # the names of their own rewards among the others


class Filters(NamedTuple):
    """The settings that keep a sampler to the likeliest tokens."""

    top_k: int
    top_p: float
    min_p: float


# The set that a token was drawn from, as model/head/supports.py encodes it, or empty for the whole vocabulary. For a
# server's token it is the filters, from which the learner rebuilds the set.
Support = bytes | Filters
FORCED = b"forced"  # in place of the support of a token that was not the policy's choice


@dataclass(frozen=True, slots=True)
class Images:
    """A prompt's pictures, as its model's processor made them."""

    key: int  # negative; equal only for the same pictures after the same tokens
    places: tuple[int, ...] = field(compare=False)  # of the placeholder tokens
    inputs: Mapping[str, Any] = field(compare=False, repr=False)  # for the model, the prompt's input_ids among them

    def keyed(self, token_ids: Sequence[int]) -> tuple[int, ...]:
        """Returns the tokens with the key for each placeholder, so that other pictures make another prefix."""
        places = set(self.places)
        return tuple(self.key if place in places else token for place, token in enumerate(token_ids))


@dataclass(frozen=True, slots=True)
class Prompt:
    """A row of data as the model is asked it.

    Attributes:
        token_ids: the tokens that the model reads.
        messages: the chat that they spell, with any system prompt. Empty for plain text.
        columns: the row's other fields.
    """

    source: str  # where its row came from, for messages: "train.jsonl, line 3"
    content: str | list[Message]  # as the row has it
    token_ids: tuple[int, ...]  # what sampler and trainer both see
    columns: Mapping[str, Any]  # the row's other fields, untouched
    messages: tuple[Message, ...] = ()  # those that `token_ids` render, the system prompt included; none for plain text
    pictures: tuple[Any, ...] = ()  # paths, bytes or PIL images
    images: Images | None = None  # once it is drawn. Until then `token_ids` has just one mark for each picture
    think_prefilled: bool = False  # it ends with a tag such as <think>. Set when it is scored
    tools: tuple[Mapping[str, Any], ...] = ()  # the schemas that its row lists, in place of the trainer's
    vocabulary: int | None = field(default=None, repr=False)  # a checksum of its tokenizer's. Set when it is sampled
    id: str = field(default="", compare=False)  # of its row, by which a run folder follows it from step to step
    dataset: str | None = field(default=None, compare=False)  # the name of its source, in a mix
    # The number of the call that sampled it, and its place in that call. This orders the groups of several ranks.
    order: tuple[int, int] = field(default=(0, 0), compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Turn:
    """One turn of the policy's in an episode, between two replies."""

    span: Span  # of the rollout's tokens
    reward: float | None = None  # the environment's
    tool_calls: int = 0
    tool_failures: int = 0
    tool_outcomes: tuple[ToolOutcome, ...] = ()  # of the calls whose arguments were not rejected
    oversized_reply: str | None = None  # whose reply to it was, all by itself, longer than an episode may be
    text: str | None = field(default=None, compare=False)  # as it was written, if its message may lack some of that
    message: int | None = None  # its place among the messages, of which an agent may itself write the assistant's


class Branch(NamedTuple):
    """Where one context of an agent's episode begins, in the rollout's `token_ids` and in its `messages`.

    The first goes on from the group's prompt. Each later one holds its whole context, and sees nothing before it.
    """

    start: int
    message: int


@dataclass(frozen=True, slots=True)
class AgentResult:
    """What an agent returned beside its completion."""

    reward: float | None = None
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)


@dataclass(eq=False)
class Episode:
    """One episode, as a tool's parameter with this annotation gets it, and a reward's parameter named `episode`.

    Attributes:
        row: the columns of its row of data, the prompt among them.
        state: a dict of its own, which is empty at first.
        environment: its instance of the environment, or None.
    """

    row: dict[str, Any]
    state: dict[str, Any] = field(default_factory=dict)
    environment: Any = None


@dataclass(frozen=True, slots=True)
class Rollout:
    """One completion of a prompt, or one episode with tools, an environment or an agent.

    Attributes:
        token_ids: every token after the prompt, with the stop token and an episode's replies. An agent's later
            branches follow the first, each with its whole context.
        text: the completion or an episode's last turn, without the stop token, or what an agent returned.
        logps: the sampler's log-prob of each token, among those that it could draw, or NaN where the model did not
            write it.
        finish_reason: "stop" or "length". An episode may also end with "turns", "timeout" or "error".
        messages: an episode's turns and the replies to them. Empty for a single completion.
    """

    token_ids: tuple[int, ...]  # all after the prompt, stop tokens included; never encoded again from `text`
    logps: tuple[float, ...]  # of each token: after temperature, within its support; NaN if the policy did not write it
    text: str  # of the last turn, for rewards and people: no stop token, nothing after a stop string
    finish_reason: FinishReason
    policy_version: int  # optimizer steps taken before it was sampled, or before its first token was
    turns: tuple[Turn, ...] = ()  # only for an episode
    messages: tuple[Message, ...] = ()  # an episode's turns and the replies to them
    routes: tuple[bytes, ...] = ()  # of a mixture of experts, for each token that it wrote: see model/moe.py
    versions: tuple[int, ...] = ()  # of each token that it wrote, if a server's weights could change on the way
    error: str | None = None  # why an episode failed
    temperature: float | None = None  # that it was sampled at
    supports: tuple[Support, ...] = field(default=(), repr=False)  # of each token that it wrote, if any is narrowed
    branches: tuple[Branch, ...] = ()  # of an agent's episode. None of them if it made no call
    result: AgentResult | None = None  # for an agent's episode, even one that failed
    episode: Episode | None = field(default=None, compare=False, repr=False)  # if a reward names it

    @property
    def written(self) -> list[Span]:
        """The spans of `token_ids` that the policy wrote, turn by turn."""
        return [turn.span for turn in self.turns] or [(0, len(self.token_ids))]

    @property
    def support_by_place(self) -> dict[int, Support]:
        return dict(zip((place for span in self.written for place in range(*span)), self.supports, strict=False))

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def oversized_reply(self) -> str | None:
        return self.turns[-1].oversized_reply if self.turns else None

    @property
    def failed(self) -> bool:
        """Whether the episode timed out, or its environment or agent raised."""
        return self.finish_reason in ("timeout", "error")

    @property
    def agent_failed(self) -> bool:
        """Whether it failed under an agent, where the policy may be to blame and so must pay for it."""
        return self.failed and self.result is not None

    @property
    def environment_reward(self) -> float | None:
        rewards = [turn.reward for turn in self.turns if turn.reward is not None]
        return sum(rewards) if rewards else None


@dataclass(frozen=True, slots=True)
class Group:
    """A prompt and its rollouts, which share a baseline. `Group(group.prompt, kept)` keeps only some of them.

    Attributes:
        prompt: a `Prompt`.
        rollouts: a sequence of `Rollout`.
    """

    prompt: Prompt
    rollouts: Sequence[Rollout]


def rollouts_of(groups: Sequence[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]


def group_ids_of(groups: Sequence[Group]) -> list[int]:
    """Returns the number of each rollout's group."""
    return [number for number, group in enumerate(groups) for _ in group.rollouts]


@dataclass(frozen=True, slots=True)
class Share:
    """This rank's rows among those of all ranks. With one process, they are all of them.

    Every rank must call `gather`, `sum` and `joined` together. They are for small facts, such as scores and counts.
    """

    group_ids: Sequence[int]  # of all ranks' rows. A group's rows are consecutive, and on one rank
    places: Sequence[int]  # of this rank's rows among them
    exchange: Callable[[Any], list[Any]] | None = field(default=None, compare=False)  # if there are other ranks

    @classmethod
    def whole(cls, group_ids: Sequence[int]) -> "Share":
        return cls(group_ids, range(len(group_ids)))

    @property
    def total(self) -> int:
        return len(self.group_ids)

    def gather(self, value: Item) -> list[Item]:
        """Returns each rank's `value`."""
        return [value] if self.exchange is None else self.exchange(value)

    def sum(self, number: Any) -> Any:
        return sum(self.gather(number))

    def joined(self, own: Sequence[Item]) -> list[Item]:
        """Returns a value for each row of all ranks, from one for each of this rank's."""
        whole: list[Any] = [None] * self.total
        for places, values in self.gather((self.places, own)):
            for place, value in zip(places, values, strict=True):
                whole[place] = value
        return whole

    def own(self, whole: Sequence[Item]) -> list[Item]:
        """Returns this rank's values, from one for each row of all ranks."""
        return [whole[place] for place in self.places]


class _Totals(list[float | None]):
    def __setitem__(self, *_: Any) -> None:
        raise GroupwiseError("totals follow from by_reward. Edit list(scores.totals), and give that to prepare.")


@dataclass(frozen=True, slots=True)
class Scores:
    """The rewards of some groups. Every list has one entry for each rollout, group after group.

    `first + second` joins the scores of two calls. With several ranks, each has those of its own groups.

    Attributes:
        totals: the weighted sum of a rollout's rewards, or None if nothing scored it.
        by_reward: each reward's scores by its name, with None where it does not apply.
    """

    by_reward: dict[str, list[float | None]]  # None: does not apply
    extras: dict[str, list[Any]] = field(default_factory=dict)  # from log_extra
    metrics: dict[str, float] = field(default_factory=dict)  # from log_metric, on all ranks
    failed: int = 0  # rollouts on all ranks that were left unscored because a reward raised or hung
    first_error: str | None = None  # of those
    none_is_zero: bool = False  # beside another reward's score, as in TRL
    groups: Sequence[Group] = field(default=(), compare=False, repr=False)  # that were scored
    weights: Sequence[float] | None = field(default=None, compare=False)  # of the rewards
    group_count: int = field(default=0, compare=False, repr=False)  # that were scored, on all ranks

    @property
    def totals(self) -> list[float | None]:
        group_ids = group_ids_of(self.groups) or range(len(self.rows()))
        weights = self.weights or [1] * len(self.by_reward)
        terms = (
            [weight * score for weight, score in zip(weights, row, strict=True) if score is not None]
            for row in self.neutral_rows(group_ids)
        )
        return _Totals(sum(row) if row else None for row in terms)

    def rows(self) -> list[tuple[float | None, ...]]:
        """Returns each rollout's scores, in the order of the rewards."""
        return list(zip(*self.by_reward.values(), strict=True))

    def neutral_rows(self, group_ids: Sequence[int]) -> list[tuple[float | None, ...]]:
        """Returns the rows for the advantages. Beside other scores, None becomes its reward's mean in the group."""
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

    def select(self, rows: Sequence[int], groups: Sequence[Group]) -> "Scores":
        """Returns the scores of those rollouts, which now make up `groups`."""
        by_reward, extras = (
            {name: [values[row] for row in rows] for name, values in columns.items()}
            for columns in (self.by_reward, self.extras)
        )
        return replace(self, by_reward=by_reward, extras=extras, groups=groups)

    def of_all_ranks(self, share: Share) -> "Scores":
        """Returns the scores of all ranks' rollouts, without their groups and extras."""
        by_reward = {name: share.joined(values) for name, values in self.by_reward.items()}
        return replace(self, by_reward=by_reward, extras={}, groups=())

    @staticmethod
    def joined(parts: Sequence["Scores"]) -> "Scores":
        """Concatenates several calls' scores. A logged metric counts by the groups of the calls that logged it."""
        if len(parts) == 1:
            return parts[0]
        extras = {
            name: [value for each in parts for value in each.extras.get(name, [None] * len(each.rows()))]
            for name in dict.fromkeys(name for each in parts for name in each.extras)
        }
        metrics = {
            name: fmean(each.metrics[name] for each in parts if name in each.metrics for _ in range(each.group_count))
            for name in dict.fromkeys(name for each in parts for name in each.metrics)
        }
        return replace(
            parts[0],
            by_reward={
                name: [value for each in parts for value in each.by_reward[name]] for name in parts[0].by_reward
            },
            extras=extras,
            metrics=metrics,
            failed=sum(each.failed for each in parts),
            first_error=next((each.first_error for each in parts if each.first_error), None),
            groups=[group for each in parts for group in each.groups],
            group_count=sum(each.group_count for each in parts),
        )

    def __add__(self, other: "Scores") -> "Scores":
        return Scores.joined([self, other])

    def beside(self, built_in: dict[str, float]) -> dict[str, float]:
        """Returns the built-in metrics together with those that the rewards logged."""
        if taken := sorted(self.metrics.keys() & built_in.keys()):
            raise GroupwiseError(
                f"A reward calls log_metric({taken[0]!r}, ...), which is a built-in name. Use another."
            ).caused_by("reward")
        return built_in | self.metrics


@dataclass(frozen=True, slots=True)
class Example:
    """One row of the loss: a sequence, and which of its tokens are trained on."""

    token_ids: tuple[int, ...]  # prompt and completion
    prompt_length: int
    trained: tuple[int, ...]  # places in `token_ids`, by the masking strategy
    logps: tuple[float, ...]  # the sampler's, of each trained token; NaN if it has none
    turn_ids: tuple[int, ...]  # of each trained token. What precedes a turn counts as its own
    turn_rewards: tuple[float | None, ...] = ()
    truncated: bool = False
    images: Images | None = None
    routes: tuple[bytes, ...] = ()  # of each trained token; empty for one that was not sampled
    supports: tuple[Support, ...] = ()  # likewise
    starts: tuple[int, ...] = ()  # of the branches after the first, each of which is a sequence of its own


@dataclass(frozen=True, slots=True)
class Collected:
    """A rank's rows of a batch, before they become tensors. With neither rewards nor `advantages`, it is supervised."""

    examples: list[Example]
    share: Share
    scores: Scores  # with the groups, if they were sampled
    metrics: Metrics = field(default_factory=dict)  # of all ranks' rows
    advantages: Sequence[float | Sequence[float]] | None = None  # a user's own: for each example, or each trained token
    temperature: float | None = None  # None: the config's
    is_sampled: bool = True  # and not stored conversations


def find_column(row: Mapping[str, Any], name: str) -> str | None:
    """Returns the row's spelling of `name`: the exact one, or the only one that differs in case or outer spaces."""
    if name in row:
        return name
    matches = [column for column in row if str(column).strip().lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None


MISSING: Any = object()


def find_field(row: Mapping[str, Any], name: str) -> Any:
    """Returns a column's value, or by a dotted name such as extra_info.tests.0 a nested one's, or else MISSING."""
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
    """Returns `find_field` of each row, but is quicker where they spell the column alike."""
    column, (outer, _, inner) = find_column(rows[0], name), name.partition(".")
    with suppress(LookupError, TypeError):
        if column is not None:
            return [row[column] for row in rows]
        if inner:
            return [row[outer][inner] for row in rows]
    return [find_field(row, name) for row in rows]


def as_scalar(value: Any) -> Any:
    """Converts a NumPy or torch scalar to Python's own. Any other value is left as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
