"""`Task`: how a run encodes prompts, plays episodes and scores them. It is checked before the weights load."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from random import Random
from typing import Any
from zlib import crc32

from groupwise.config import TrainConfig
from groupwise.data.chat.dialogue import ChatDialogue
from groupwise.data.feed import Feed
from groupwise.data.image_inputs import ImageEncoder
from groupwise.data.masking import rollout_example, spans_in_prompt
from groupwise.data.prompts import PromptEncoder
from groupwise.engine.constraints.grammar import column_of, grammar_for
from groupwise.engine.constraints.guide import Guides
from groupwise.engine.request import Request, StopRule
from groupwise.engine.sampling_params import SamplingParams
from groupwise.engine.vllm.engine import check_guided
from groupwise.envs.agents.agent import Agent
from groupwise.envs.agents.config import AgentConfig
from groupwise.envs.environment import reset_takes_column
from groupwise.envs.episode import EpisodeConfig
from groupwise.envs.episodes import Episodes
from groupwise.envs.tools import Toolbox
from groupwise.errors import GroupwiseError
from groupwise.model.loading import ModelSource
from groupwise.model.vision import placeholder_ids
from groupwise.rewards.answers import opens_reasoning
from groupwise.rewards.scoring import Scorer, TrainerState
from groupwise.types import AgentResult, Example, Group, Prompt, Rollout, Scores, find_column

_TRIAL_TEXT = "The answer is 1."


class Task:
    def __init__(
        self,
        source: ModelSource,
        scorer: Scorer,
        toolbox: Toolbox,
        environment: Any,
        config: TrainConfig,
        agent: Agent | None = None,
    ) -> None:
        self.source, self.scorer, self._config, self._agent = source, scorer, config, agent
        self.vocabulary = getattr(source.config.get_text_config(), "vocab_size", None) or len(source.tokenizer)
        self.guides = Guides(source.tokenizer, self.vocabulary)
        episodic = bool(toolbox.names) or environment is not None
        if (toolbox.names or agent) and "tools" in (config.chat_template_kwargs or {}):
            raise GroupwiseError("chat_template_kwargs has 'tools', which would hide the real ones. Remove it.")
        processor = None if agent else source.processor  # the endpoint takes only text
        self.encode = PromptEncoder(
            source.tokenizer,
            config.prompt_column,
            config.system_prompt,
            config.use_chat_template or episodic or bool(agent and source.tokenizer.chat_template),
            config.chat_template_kwargs,
            config.prompt_template,
            toolbox.schemas,
            prompt_optional=(environment or agent) is not None and config.prompt_column == "prompt",
            image_encoder=processor and ImageEncoder(processor, placeholder_ids(source.config)),
            is_read=partial(_names_column, scorer, environment, agent),
            split_special_tokens=config.split_special_tokens,
            reads_tools=agent is None,
        )
        self.episodes, self.agent, most_episodes = None, None, config.prompts_per_batch * config.group_size
        if agent is not None:
            limit = partial(_longest_context, config, source.context_length)
            check = check_guided if config.uses_vllm else lambda _: None
            dialogue = ChatDialogue(self.encode.chat)
            self.agent = AgentConfig(agent, self.encode, dialogue, self.guides, most_episodes, limit, check)
        if episodic:
            self.encode.chat.render("An episode", [{"role": "user", "content": _TRIAL_TEXT}])
            self.episodes = EpisodeConfig(
                ChatDialogue(self.encode.chat, self.encode.image_encoder),
                toolbox,
                environment,
                most_episodes,
                source.context_length,
                on_error=config.on_reward_error,
                row_of=self.encode.row_of,
                keeps_episodes=scorer.names_the_episode,
            )

    def names_column(self, column: str) -> bool:
        """Returns whether a reward or the agent has a parameter for this column."""
        return _names_column(self.scorer, None, self._agent, column)

    def reads(self, column: str) -> bool:
        """Returns whether a reward, a tool, the environment or the agent may get this column."""
        return self.scorer.reads(column) or self.plays_with(column)

    def plays_with(self, column: str) -> bool:
        if self.episodes is not None:
            return self.episodes.keeps_episodes or self.episodes.toolbox.takes_the_episode
        return self._agent is not None and self._agent.reads(column)

    def in_use(self) -> AbstractContextManager[None]:
        """Keeps an agent's endpoint listening from one batch to the next."""
        return self.agent.in_use() if self.agent else nullcontext()

    @cached_property
    def vocabulary_checksum(self) -> int:
        """A number that differs between tokenizers whose ids mean different things."""
        ids = self.source.tokenizer.get_vocab()
        return crc32(ascii(sorted(ids, key=ids.__getitem__)).encode())

    def feed(self, data: Any, settings: SamplingParams, shuffle: bool | None, *, scored: bool = True) -> Feed:
        """Opens `data` as prompts that leave room for a completion. If `scored`, it must suit the rewards too."""
        checks = _Checks(self, settings, self.scorer if scored else Scorer([]))
        limit = self.longest_prompt(settings)
        return Feed(data, self.encode, checks, max_prompt_length=limit, shuffle=shuffle, seed=self._config.seed)

    def longest_prompt(self, settings: SamplingParams) -> int | None:
        """Checks the sampling settings against the model, and returns how many tokens they leave for a prompt."""
        if unknown := [token for token in settings.stop_token_ids if token >= self.vocabulary]:
            raise GroupwiseError(f"stop_token_ids has {unknown[0]}, but the model's ids end at {self.vocabulary - 1}.")
        if self.agent is not None:
            if settings.constraint:
                raise GroupwiseError("A constraint would apply to every call. Have the agent send a response_format.")
        elif self.episodes is None:
            of_episodes = ("max_turns", "max_turn_tokens", "episode_timeout")
            settings.refuse_changed(of_episodes, unless="tools, an environment or an agent")
        elif settings.constraint and self.episodes.toolbox.names:
            raise GroupwiseError("A constraint applies to every turn, so no tool could be called. Keep one of them.")
        if (context := self.source.context_length) is not None and settings.max_new_tokens >= context:
            raise GroupwiseError(
                f"max_new_tokens={settings.max_new_tokens} leaves no room for a prompt in the model's context of "
                f"{context} tokens. Lower it."
            )
        return _room(self._config.max_prompt_length, settings, context)

    def check_tokens(self, source: str, token_ids: tuple[int, ...]) -> None:
        if (largest := max(token_ids, default=0)) >= self.vocabulary:
            raise GroupwiseError(
                f"{source} has token id {largest}, but the model's ids end at {self.vocabulary - 1}. "
                "Use the model's own tokenizer, or resize its embeddings."
            )

    def score(self, groups: Sequence[Group], state: TrainerState) -> Scores:
        return self.scorer([replace(group, prompt=self._for_rewards(group.prompt)) for group in groups], state)

    def start_rewards(self, state: TrainerState, prompt: Prompt, rollout: Rollout) -> None:
        """Starts the rewards that can score one rollout while others are still being sampled."""
        self.scorer.start(self._for_rewards(prompt), rollout, state)

    def _for_rewards(self, prompt: Prompt) -> Prompt:
        return replace(prompt, think_prefilled=self.think_prefilled(prompt))

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        """Returns each rollout as a row of the loss, by the masking strategy."""
        return [example for group in groups for example in self._examples(group)]

    def _examples(self, group: Group) -> list[Example]:
        strategy, prompt = self._config.masking_strategy, group.prompt
        in_prompt = spans_in_prompt(self.encode.chat, prompt) if strategy == "rlhf" else []
        return [rollout_example(prompt.token_ids, each, strategy, in_prompt, prompt.images) for each in group.rollouts]

    def think_prefilled(self, prompt: Prompt) -> bool:
        """Returns whether the chat template has opened the model's reasoning for it. An agent's result lacks that."""
        return self.agent is None and opens_reasoning(self.source.tokenizer.decode(prompt.token_ids[-16:]))

    def try_out(self, prompt: Prompt) -> None:
        """Starts one episode and scores one made-up group, so that a fault shows at once."""
        config, tokenizer = self._config, self.source.tokenizer
        token_ids = tuple(tokenizer.encode(_TRIAL_TEXT, add_special_tokens=False))
        rollout = Rollout(token_ids, (0.0,) * len(token_ids), _TRIAL_TEXT, "stop", policy_version=0)
        if self.episodes is not None:
            request = Request(prompt, Random(0), StopRule(config, set(), tokenizer))
            with closing(Episodes(self.episodes, [[request]], [config.seed], config, (), 0)) as episodes:
                while not episodes.ready(seconds=0.05):
                    pass
            prompt, said = request.prompt, ({"role": "assistant", "content": _TRIAL_TEXT},)
            rollout = replace(rollout, messages=said, episode=episodes.episode_of(request))
        if self.agent is not None:
            rollout = replace(rollout, result=AgentResult())
        try:
            self.scorer.try_out(Group(self._for_rewards(prompt), (rollout,) * config.group_size), config.steps)
        except GroupwiseError as error:
            error.args = (f"{error} This was a trial on {_TRIAL_TEXT!r}, which check_rewards=False turns off.",)
            raise


def _names_column(scorer: Scorer, environment: Any, agent: Agent | None, column: str) -> bool:
    return scorer.names_column(column) or reset_takes_column(environment, column) or bool(agent and agent.names(column))


def _longest_context(config: TrainConfig, context: int | None, settings: SamplingParams) -> int | None:
    return _room(config.max_prompt_length, settings, context, config.kv_cache_tokens)


def _room(longest: int | None, settings: SamplingParams, *totals: int | None) -> int | None:
    """Returns the tokens that a prompt may have: at most `longest`, and with its completion at most each total."""
    limits = [total - settings.max_new_tokens for total in totals if total]
    return min([*limits, *filter(None, [longest])], default=None)


@dataclass(frozen=True)
class _Checks:
    """The checks on rows that are sampled with `settings` and scored by `scorer`."""

    task: Task
    settings: SamplingParams
    scorer: Scorer

    def check_prompt(self, prompt: Prompt) -> None:
        self.scorer.check_columns(prompt)
        if (config := self.task.agent) is not None:
            config.agent.check_row(prompt, config.encode.row_of(prompt))
        self.task.check_tokens(prompt.source, prompt.token_ids)
        if make_guide := self.task.guides.of(prompt, self.settings, ()):
            make_guide(prompt.token_ids)

    def check_rows(self, rows: Sequence[Mapping[str, Any]], label: Callable[[int], str]) -> None:
        self.scorer.check_answers(rows, label)
        for number, row in enumerate(rows if column_of(self.settings.constraint) else ()):
            grammar_for(self.settings.constraint, row, label(number))

    def reads(self, column: str) -> bool:
        constraining = (column_of(self.settings.constraint) or "").partition(".")[0]
        is_constraining = bool(constraining and find_column({column: None}, constraining))
        return self.scorer.reads(column) or self.task.plays_with(column) or is_constraining
