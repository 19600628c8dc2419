"""`Sampler`: turns prompts into a job of requests, runs an engine on it, and returns the groups."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Protocol

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from groupwise.data.chat.template import Chat
from groupwise.data.chat.turns import call_stop_ids, end_of_turn_ids
from groupwise.engine.builtin import BuiltinEngine, EngineLimits, EngineOptions, EngineStats
from groupwise.engine.constraints.guide import Guides
from groupwise.engine.hf_generate import GenerateEngine
from groupwise.engine.request import Engine, Request, StopRule, TokenRules, declared_stop_ids, ids_without_text
from groupwise.engine.sampling_params import SamplingParams
from groupwise.envs.agents.config import AgentConfig
from groupwise.envs.agents.episodes import AgentEpisodes
from groupwise.envs.episode import EpisodeConfig
from groupwise.envs.episodes import Episodes
from groupwise.model.policy import Policy, TreePolicy
from groupwise.model.vision import placeholder_ids
from groupwise.types import Group, Prompt, Rollout

_IDLE_SECONDS = 0.05  # that an engine without work waits for a job at a time
_ORDERS = count()  # earlier requests come first, whichever job they are of

# Opens an engine for these settings, and for about this many requests at a time.
OpenEngine = Callable[[SamplingParams, int], AbstractContextManager[Engine]]
OnFinished = Callable[[Prompt, Rollout], None]


class Requests(Protocol):
    """The requests of some groups, and what happens between their turns: `Completions`, or a batch of episodes."""

    rows_at_a_time: int

    @property
    def is_done(self) -> bool: ...

    def ready(self, seconds: float = 0) -> list[Request]:
        """Returns the requests that can begin a turn. It may wait up to `seconds` for one."""

    def turn_ended(self, request: Request) -> None: ...

    def groups(self) -> list[Group]: ...

    def close(self) -> None: ...


class Completions:
    """Requests of one turn each."""

    def __init__(self, groups: Sequence[list[Request]], version: int, on_finished: OnFinished | None) -> None:
        self._groups, self._version, self._on_finished = groups, version, on_finished
        self._unstarted = [request for requests in groups for request in requests]
        self.rows_at_a_time = len(self._unstarted)
        self._rollouts: dict[Request, Rollout] = {}

    @property
    def is_done(self) -> bool:
        return len(self._rollouts) == self.rows_at_a_time

    def ready(self, seconds: float = 0) -> list[Request]:
        requests, self._unstarted = self._unstarted, []
        return requests

    def turn_ended(self, request: Request) -> None:
        self._rollouts[request] = rollout = request.rollout(self._version)
        if self._on_finished:
            self._on_finished(request.prompt, rollout)

    def groups(self) -> list[Group]:
        return [Group(each[0].prompt, tuple(map(self._rollouts.__getitem__, each))) for each in self._groups]

    def close(self) -> None:
        """Does nothing, since completions hold nothing open."""


@dataclass(frozen=True)
class Job:
    """Groups that are being sampled. An engine can leave it unfinished, and another go on with it."""

    requests: Requests
    settings: SamplingParams
    in_a_turn: dict[Request, None]


@dataclass(frozen=True)
class Sampler:
    engine: OpenEngine
    tokenizer: PreTrainedTokenizerBase
    tokens: TokenRules
    episodes: EpisodeConfig | None = None  # makes each rollout an episode
    guides: Guides | None = None  # needed for a constraint or a thinking budget
    agent: AgentConfig | None = None  # in place of `episodes`

    def job(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        settings: SamplingParams,
        seed: str,
        policy_version: int,
        rows: Sequence[int] = (),
        on_finished: OnFinished | None = None,
    ) -> Job:
        """Returns the job of sampling a group for each prompt. Its draws depend only on `seed` and on each one's row.

        `rows` are the prompts' places in their batch, if they are only a rank's share of it.
        """
        tokens, is_an_episode = self.tokens, (self.episodes or self.agent) is not None
        plain, chat = (StopRule(settings, ids, self.tokenizer) for ids in (tokens.stop, tokens.stop_in_a_chat))
        stops = [chat if prompt.messages or is_an_episode else plain for prompt in prompts]
        names = [f"{seed}/{row}" for row in rows or range(len(prompts))]
        guided = [
            self.guides.of(p, settings, stop.ids) if self.guides else None
            for p, stop in zip(prompts, stops, strict=True)
        ]
        groups = [
            [
                Request(prompt, Random(f"{name}/{member}"), stop, next(_ORDERS), tokens.banned, is_an_episode, guide)
                for member in range(group_size)
            ]
            for name, prompt, stop, guide in zip(names, prompts, stops, guided, strict=True)
        ]
        seeds = [Random(f"{name}/environment").getrandbits(31) for name in names]
        rest = groups, seeds, settings, tokens.stop_in_a_chat, policy_version, on_finished
        if self.agent is not None and groups:
            return Job(AgentEpisodes(self.agent, *rest), settings, {})
        if self.episodes is not None and groups:
            return Job(Episodes(self.episodes, *rest), settings, {})
        return Job(Completions(groups, policy_version, on_finished), settings, {})

    def finish(self, job: Job, ahead: Sequence[Job] = ()) -> list[Group]:
        """Samples until `job` is done, and returns its groups. The jobs `ahead` use the room that it leaves."""
        with closing(job.requests):
            if not job.requests.is_done:
                self._run([job, *ahead])
        return job.requests.groups()

    def _run(self, jobs: Sequence[Job]) -> None:
        first, rows = jobs[0], sum(job.requests.rows_at_a_time for job in jobs)
        with torch.no_grad(), self.engine(first.settings, rows) as engine:
            for request in (request for job in jobs for request in job.in_a_turn):
                engine.add(request)
            while not first.requests.is_done:
                for job in jobs:
                    for request in job.requests.ready(_IDLE_SECONDS * (job is first and not engine.is_busy)):
                        job.in_a_turn[request] = None
                        engine.add(request)
                for request in engine.step() if engine.is_busy else ():
                    job = next(job for job in jobs if request in job.in_a_turn)
                    del job.in_a_turn[request]
                    job.requests.turn_ended(request)


@contextmanager
def local_engine(
    policy: Policy,
    limits: EngineLimits,
    stats: EngineStats,
    settings: SamplingParams,
    rows: int,
    version: int | None = None,
    options: EngineOptions | None = None,
) -> Iterator[Engine]:
    """Opens the engine that samples on the policy's own weights, which must not change within the block."""
    if not isinstance(policy, TreePolicy):
        yield GenerateEngine(policy, limits, settings)
        return
    policy.model.eval()
    with (
        policy.backbone.decoding(),
        closing(BuiltinEngine(policy, limits, stats, settings, rows, version, options)) as engine,
    ):
        yield engine


def token_rules(model: PreTrainedModel, chat: Chat) -> TokenRules:
    """Finds the tokens that end a completion, and those that are never drawn."""
    stop, head = frozenset(declared_stop_ids(model, chat.tokenizer)), model.get_output_embeddings()
    head_size = getattr(head, "out_features", None) or model.config.get_text_config().vocab_size
    banned = {*placeholder_ids(model.config), *ids_without_text(chat.tokenizer, head_size) - stop}
    # Whether or not `chat` has tools, since a row or an environment may bring its own.
    return TokenRules(stop, stop | end_of_turn_ids(chat, stop) | call_stop_ids(chat), tuple(sorted(banned)))
