"""Batches of stored conversations, which need no sampling."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

from groupwise.config import TrainConfig
from groupwise.data import pictures
from groupwise.data.chat.messages import is_chat, normalized_messages
from groupwise.data.checksums import digest, tokens_checksum
from groupwise.data.conversations import Conversation, conversations_in
from groupwise.data.feed import epochs
from groupwise.data.labels import differing, is_named_like_a_score
from groupwise.data.prompts import PromptEncoder
from groupwise.data.rows import Row, Rows, is_stream
from groupwise.data.source import sources_of
from groupwise.errors import GroupwiseError, warn
from groupwise.objective.advantages import AdvantageRule
from groupwise.objective.objective import Objective
from groupwise.rollout.metrics import reward_metrics
from groupwise.rollout.task import Task
from groupwise.rollout.worker import check_ranks_agree
from groupwise.runtime.distributed import Ranks
from groupwise.types import Collected, Metrics, Scores, find_column

_NO_TURN_REWARDS = "per_turn_advantages needs saved rollouts of an environment that rewards turns."


class OfflineData:
    """Gives `prompts_per_batch` groups at a time, epoch after epoch. Without rewards, each conversation is a group."""

    def __init__(self, data: Any, task: Task, objective: Objective, config: TrainConfig) -> None:
        self._config, self._data, self.encode = config, data, task.encode
        self.conversations = _read(self.rows(), task, objective, config)
        self.names, self.groups = _reward_names(self.conversations), _grouped(self.conversations)
        self._check_options(task, objective)
        _check_signal(self.groups, objective, config)
        self.restart()

    def restart(self) -> None:
        """Goes back to the first group."""
        order = epochs(range(len(self.groups)), self._config.shuffle_dataset is not False, f"{self._config.seed}")
        self._endless = map(self.groups.__getitem__, order)
        self._waiting: list[list[Conversation]] = []
        self._taken, self._checksum, self.uncommitted = 0, 0, 0

    @property
    def metrics(self) -> Metrics:
        return {"epoch": self._taken / len(self.groups)}

    @property
    def position(self) -> dict[str, Any]:
        return {"taken": self._taken, "checksum": self._checksum, "size": len(self.groups)}

    @cached_property
    def checksums(self) -> dict[str, str]:
        examples = [[(each.example.token_ids, each.example.trained) for each in group] for group in self.groups]
        return {"conversations": digest(examples), "rewards": digest([each.rewards for each in self.conversations])}

    def seek(self, position: Mapping[str, Any]) -> None:
        self._consume(islice(self._endless, position["taken"]))

    def rows(self) -> Iterator[Row]:
        return _rows(self._data, self.encode)

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def next_batch(self, objective: Objective, ranks: Ranks) -> Collected:
        """Returns this rank's rows of the next batch, and the same again until `commit`."""
        self._waiting = self._waiting or list(islice(self._endless, self._config.prompts_per_batch))
        self.uncommitted = len(self._waiting)
        return _collected(self._waiting, self.names, objective, ranks)

    def commit(self) -> None:
        if self.uncommitted:
            self._consume(self._waiting)
        self.uncommitted = 0

    def rewind(self) -> None:
        self.uncommitted = 0

    def _consume(self, groups: Iterable[list[Conversation]]) -> None:
        for group in groups:
            self._checksum = tokens_checksum((each.example.token_ids for each in group), self._checksum)
            self._taken += 1
        self._waiting = []

    def _check_options(self, task: Task, objective: Objective) -> None:
        """Refuses what could take no effect on a run that has only these conversations."""
        logps = (logp for each in self.conversations for logp in each.example.logps)
        if objective.sampler_correction_mode and all(logp != logp for logp in logps):
            raise GroupwiseError("sampler_correction_mode needs log-probs, which only saved rollouts have. Remove it.")
        if self._config.per_turn_advantages and not self.names:
            raise GroupwiseError(_NO_TURN_REWARDS)
        if objective.use_kl_in_reward and not self.names:
            raise GroupwiseError("use_kl_in_reward needs rewards, and these conversations have none. Remove it.")
        is_idle = self._config.prompt_template and not task.scorer.names  # with rewards, it may serve `evaluate`
        if is_idle and not any(find_column(row.cells, "completion") for row in self.rows()):
            self._config.refuse_changed(["prompt_template"], unless="a 'completion' column")


def conversation_batch(data: Any, task: Task, objective: Objective, config: TrainConfig, ranks: Ranks) -> Collected:
    """Returns this rank's rows of a batch that has all the conversations of `data`."""
    conversations = _read(_rows(data, task.encode), task, objective, config)
    _check_signal(groups := _grouped(conversations), objective, config)
    collected = _collected(groups, names := _reward_names(conversations), objective, ranks)
    return collected if names else replace(collected, temperature=1.0)  # the sampler's says nothing of these


def _rows(data: Any, encode: PromptEncoder) -> Iterator[Row]:
    for source in sources_of(data):
        if is_stream(opened := source.opened()) or source.weight != 1:
            raise GroupwiseError("conversations are read whole and grouped, so they take no stream and no weight.")
        yield from Rows(source, opened, [*encode.columns, "completion"], "conversations")


def _read(rows: Iterable[Row], task: Task, objective: Objective, config: TrainConfig) -> list[Conversation]:
    conversations = []
    for label, row, _ in rows:
        _refuse_pictures(label, row, task)
        if row.get("reward_weights") and objective.reward_weights is None:
            raise GroupwiseError(
                f"{label} was sampled with reward_weights={row['reward_weights']}. Give the objective these, or "
                "others of your choice."
            )
        conversations += conversations_in(label, row, task.encode, config.masking_strategy)
    return _fitting(conversations, task, config)


def _reward_names(conversations: Iterable[Conversation]) -> list[str]:
    return list(dict.fromkeys(name for each in conversations for name in each.rewards))


def _grouped(conversations: Sequence[Conversation]) -> list[list[Conversation]]:
    has_rewards = any(each.rewards for each in conversations)
    groups: dict[Hashable, list[Conversation]] = {}
    for number, conversation in enumerate(conversations):
        groups.setdefault(conversation.group if has_rewards else number, []).append(conversation)
    return list(groups.values())


def _collected(groups: Sequence[list[Conversation]], names: list[str], objective: Objective, ranks: Ranks) -> Collected:
    check_ranks_agree("conversations", (each.example.token_ids for group in groups for each in group), ranks)
    places = ranks.deal([sum(len(each.example.token_ids) for each in group) for group in groups])
    share = ranks.share(places, [len(groups[place]) for place in places])
    members = [each for place in places for each in groups[place]]
    by_reward = {name: [each.rewards.get(name) for each in members] for name in names}
    scores = Scores(by_reward, weights=objective.reward_weights)
    metrics = reward_metrics(scores, share) if names else {}
    return Collected([each.example for each in members], share, scores, metrics, is_sampled=False)


def _check_signal(groups: Sequence[list[Conversation]], objective: Objective, config: TrainConfig) -> None:
    """Refuses conversations from which nothing, or the wrong thing, would be learnt."""
    conversations = [each for group in groups for each in group]
    examples, names = [each.example for each in conversations], _reward_names(conversations)
    if names and config.per_turn_advantages and all(r is None for each in examples for r in each.turn_rewards):
        raise GroupwiseError(_NO_TURN_REWARDS)
    if objective.mask_truncated_completions and all(each.truncated for each in examples):
        raise GroupwiseError(
            "Every conversation was cut off when it was sampled, and would be masked. Set the objective's "
            "mask_truncated_completions to False."
        )
    if not names:
        return _check_labels(conversations)
    rule = AdvantageRule(objective.options)
    rule.weights(len(names))
    scored = [sum(any(r is not None for r in each.rewards.values()) for each in group) for group in groups]
    if not any(scored):
        raise GroupwiseError("Every reward of the conversations is empty. For supervised steps, remove the column.")
    if rule.estimator.built_in and (alone := sum(count < 2 for count in scored)):
        advice = (
            "fewer than two scored conversations, and such a group teaches nothing. A prompt is all before the "
            "last assistant turn; to group episodes that part earlier, give them the same 'group'."
        )
        if alone == len(scored):
            raise GroupwiseError(f"Every prompt has {advice} For supervised steps, remove the rewards.")
        warn(f"{alone} of {len(scored)} prompts have {advice}")


def _check_labels(conversations: list[Conversation]) -> None:
    """Refuses a column that marks some completions as bad, since supervised steps would make those likelier too."""
    by_prompt: defaultdict[Hashable, list[Conversation]] = defaultdict(list)
    for each in conversations:
        for prompt in {each.group, each.example.token_ids[: each.example.trained[0]]}:  # episodes may part earlier
            by_prompt[prompt].append(each)
    for rivals in by_prompt.values():
        name = next(differing(each.labels for each in rivals), None)
        if name is not None and len({each.example.token_ids for each in rivals}) > 1:
            raise GroupwiseError(
                f"The completions of the prompt of {rivals[0].source} differ in {name!r}, which is not read, so bad "
                "ones would be learnt as well as good ones. If it is their reward, name it 'reward', as with "
                f"Source(data, rename={{{name!r}: 'reward'}}). Otherwise remove the bad rows, or that column."
            )
    if name := next(filter(is_named_like_a_score, (name for each in conversations for name in each.labels)), None):
        warn(f"The data has {name!r}, which is not read, so all its conversations are learnt. Remove any that are bad.")


def _refuse_pictures(label: str, row: Mapping[str, Any], task: Task) -> None:
    chats = [normalized_messages(label, cell) for cell in row.values() if is_chat(cell)]
    listed = task.encode.image_encoder and pictures.in_columns(label, row)
    if any(map(pictures.in_parts, chats)) or listed or pictures.unseen_columns(row, by_a_vision_model=False):
        raise GroupwiseError(f"{label} has a picture, and stored conversations must be text. Train on it as data.")


def _fitting(conversations: list[Conversation], task: Task, config: TrainConfig) -> list[Conversation]:
    context, longest_prompt = task.source.context_length, config.max_prompt_length
    if not conversations:
        raise GroupwiseError("There are no conversations: the data has no rows.")
    kept = []
    for each in conversations:
        task.check_tokens(each.source, each.example.token_ids)
        bounds, prompt_length = (0, *each.example.starts, len(each.example.token_ids)), each.example.prompt_length
        length = max(stop - start for start, stop in pairwise(bounds))
        if length <= (context or length) and prompt_length <= (longest_prompt or prompt_length):
            kept.append(each)
    limits = f"The model's context is {context} tokens, and max_prompt_length is {longest_prompt}. None is ever cut."
    if not kept:
        raise GroupwiseError(f"Every conversation is too long. {limits}")
    if len(kept) < len(conversations):
        warn(f"Skipped {len(conversations) - len(kept)} conversations as too long, and kept {len(kept)}. {limits}")
    return kept
