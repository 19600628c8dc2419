"""Batches of stored conversations, which need no sampling."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import islice
from typing import Any

from groupwise.config import TrainConfig
from groupwise.data import pictures
from groupwise.data.chat.messages import is_chat, tidied
from groupwise.data.checksums import digest, tokens_checksum
from groupwise.data.conversations import Conversation, conversations_in
from groupwise.data.feed import epochs
from groupwise.data.labels import differing, is_named_like_a_score
from groupwise.data.rows import Row, Rows, is_stream
from groupwise.data.source import sources_of
from groupwise.errors import GroupwiseError, warn
from groupwise.objective.advantages import AdvantageRule
from groupwise.objective.objective import Objective
from groupwise.rollout.dynamic_sampling import weighed_scores
from groupwise.rollout.task import Task
from groupwise.types import Collected, Scores, find_column


class OfflineData:
    """A batch is `prompts_per_batch` groups. Without rewards, each conversation is a group."""

    def __init__(self, data: Any, task: Task, objective: Objective, config: TrainConfig) -> None:
        self._config, self._weights = config, objective.reward_weights
        self._data, self.encode = data, task.encode
        self.conversations = _fitting(list(_read(self.rows(), task, objective, config)), task, config)
        self.names = list(dict.fromkeys(name for each in self.conversations for name in each.rewards))
        groups: dict[Hashable, list[Conversation]] = {}
        for number, conversation in enumerate(self.conversations):
            groups.setdefault(conversation.group if self.names else number, []).append(conversation)
        self.groups = list(groups.values())
        self._check(objective)
        order = epochs(range(len(self.groups)), config.shuffle_dataset is not False, f"{config.seed}")
        self._endless = map(self.groups.__getitem__, order)
        self._waiting: list[list[Conversation]] = []
        self._taken, self._checksum = 0, 0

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
        for source in sources_of(self._data):
            if is_stream(opened := source.opened()) or source.weight != 1:
                raise GroupwiseError("conversations are read whole and grouped, so they take no stream and no weight.")
            yield from Rows(source, opened, [*self.encode.columns, "completion"], "conversations")

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def look_ahead(self, step: int) -> None:
        """There is nothing to sample."""

    def collect(self, step: int) -> Collected:
        self._waiting = groups = self._waiting or list(islice(self._endless, self._config.prompts_per_batch))
        members = [each for group in groups for each in group]
        group_ids = [number for number, group in enumerate(groups) for _ in group]
        scores = Scores({name: [each.rewards.get(name) for each in members] for name in self.names})

        def consume() -> dict[str, float]:
            self._consume(groups)
            metrics = {"epoch": self._taken / len(self.groups)}
            if not self.names:
                return metrics
            return weighed_scores(scores, group_ids, self._weights).metrics | metrics

        examples = [each.example for each in members]
        return Collected(examples, group_ids, scores, sum(len(each.token_ids) for each in examples), consume)

    def _consume(self, groups: Iterable[list[Conversation]]) -> None:
        for group in groups:
            self._checksum = tokens_checksum((each.example.token_ids for each in group), self._checksum)
            self._taken += 1
        self._waiting = []

    def _check(self, objective: Objective) -> None:
        examples = [each.example for each in self.conversations]
        if objective.sampler_correction_mode and all(logp != logp for each in examples for logp in each.logps):
            raise GroupwiseError("sampler_correction_mode needs log-probs, which only saved rollouts have. Remove it.")
        if self._config.per_turn_advantages and not any(r is not None for each in examples for r in each.turn_rewards):
            raise GroupwiseError("per_turn_advantages needs saved rollouts of an environment that rewards turns.")
        if objective.mask_truncated_completions and all(each.truncated for each in examples):
            raise GroupwiseError(
                "Every conversation was cut off when it was sampled, and would be masked. Set the objective's "
                "mask_truncated_completions to False."
            )
        if not self.names:
            _check_labels(self.conversations)
            if objective.use_kl_in_reward:
                raise GroupwiseError("use_kl_in_reward needs rewards, and these conversations have none. Remove it.")
            return
        rule = AdvantageRule(objective.options)
        rule.weights(len(self.names))
        scored = [sum(any(r is not None for r in each.rewards.values()) for each in group) for group in self.groups]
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


def _read(rows: Iterable[Row], task: Task, objective: Objective, config: TrainConfig) -> Iterator[Conversation]:
    templated = False
    for label, row, _ in rows:
        _refuse_pictures(label, row, task)
        if row.get("reward_weights") and objective.reward_weights is None:
            raise GroupwiseError(
                f"{label} was sampled with reward_weights={row['reward_weights']}. Give the objective these, or "
                "others of your choice."
            )
        templated |= bool(find_column(row, "completion"))
        yield from conversations_in(label, row, task.encode, config.masking_strategy)
    if not templated and not task.scorer.names:  # with rewards, it may serve `evaluate`
        config.refuse_changed(["prompt_template"], unless="a 'completion' column")


def _check_labels(conversations: list[Conversation]) -> None:
    """Supervised steps make every completion likelier, also one that a column marks as bad."""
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
    chats = [tidied(label, cell) for cell in row.values() if is_chat(cell)]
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
        length, prompt_length = len(each.example.token_ids), each.example.prompt_length
        if length <= (context or length) and prompt_length <= (longest_prompt or prompt_length):
            kept.append(each)
    limits = f"The model's context is {context} tokens, and max_prompt_length is {longest_prompt}. None is ever cut."
    if not kept:
        raise GroupwiseError(f"Every conversation is too long. {limits}")
    if len(kept) < len(conversations):
        warn(f"Skipped {len(conversations) - len(kept)} conversations as too long, and kept {len(kept)}. {limits}")
    return kept
