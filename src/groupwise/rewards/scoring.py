"""Scores groups with every reward function: synchronous ones here or in workers, and async ones concurrently."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import Any

from groupwise.calling import PROGRESS, described, name_of
from groupwise.errors import GroupwiseError, warn
from groupwise.event_loop import on_the_users_loop, without_blocking
from groupwise.rewards.calls import Call, Failure, Outcome
from groupwise.rewards.early import EarlyCalls
from groupwise.rewards.function import EPISODE, RESERVED_NAMES, Pair, RewardError, RewardFunction
from groupwise.rewards.limits import CallTimedOut, TimeLimit
from groupwise.rewards.workers import WorkerPool
from groupwise.types import AGENT, ENVIRONMENT, Group, Prompt, Rollout, Scores, rollouts_of

Made = list[tuple[Call, Outcome | Failure]]

_TRIALS = 3


@dataclass(frozen=True, slots=True)
class TrainerState:
    """The training progress that a batch reward receives as `trainer_state`."""

    global_step: int
    max_steps: int


class Scorer:
    """A run's reward functions. Call it with groups to get their `Scores`.

    `on_error` is "stop", "unscored", or the score that a failed call gives. `concurrency` limits the calls in flight
    for each async reward. With `tools` or an `environment`, a reward can name `episode`.
    """

    none_is_zero = False

    def __init__(
        self,
        rewards: Callable[..., Any] | Sequence[Callable[..., Any]],
        *,
        tools: bool = False,
        environment: bool = False,
        agent: bool = False,
        on_error: str | float = "stop",
        timeout: float | None = None,
        workers: int | None = None,
        concurrency: int = 256,
    ) -> None:
        functions: list[Any] = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
        if not all(map(callable, functions)):
            raise GroupwiseError(f"rewards must be a function or a list of functions, not {rewards!r:.80}.")
        self._environment, self._on_error, self.timeout, self._concurrency = environment, on_error, timeout, concurrency
        self.has_an_agent, self._has_episodes = agent, tools or environment
        self.before_exit: Callable[[GroupwiseError], object] | None = None  # see TimeLimit
        self.rewards: dict[str, RewardFunction] = {}
        for function in functions:
            name = stem = name_of(function)
            copies = 1
            while name in self.names:  # two lambdas must not share a metric
                copies += 1
                name = f"{stem}_{copies}"
            self.rewards[name] = RewardFunction(function, name)
        plain = {name: each.function for name, each in self.rewards.items() if workers and each.can_run_in_a_worker}
        if workers and not plain:
            raise GroupwiseError("reward_workers has no effect on async rewards and reward models. Remove it.")
        self._pool, self._in_workers = WorkerPool(workers, plain, timeout) if workers else None, set(plain)
        # Those whose scores depend on each other. A batch function may turn out to be one.
        self._comparing = {name for name, each in self.rewards.items() if each.per_group}
        self._trials_passed = Counter[str]()
        self._slots: dict[str, asyncio.Semaphore] = {}  # of the async rewards
        self._early, self._until_scored, self._users = EarlyCalls(), ExitStack(), 0

    @property
    def names(self) -> list[str]:
        return [*self.rewards] + [ENVIRONMENT] * self._environment + [AGENT] * self.has_an_agent

    @property
    def main_names(self) -> list[str]:
        """The names, but not the agent's beside others, since most agents give no reward."""
        return [*self.rewards] if self.has_an_agent and self.rewards else self.names

    @property
    def names_the_episode(self) -> bool:
        return any(reward.names_the_episode for reward in self.rewards.values())

    @property
    def correctness_names(self) -> list[str]:
        """Returns the names of the built-in rewards that check an answer."""
        return [name for name, reward in self.rewards.items() if reward.checks_correctness]

    def names_column(self, column: str) -> bool:
        return any(reward.names(column) for reward in self.rewards.values())

    def reads(self, column: str) -> bool:
        """Returns whether a reward or the environment may receive this column."""
        return self._environment or any(reward.reads(column) for reward in self.rewards.values())

    def check_columns(self, prompt: Prompt) -> None:
        if hidden := sorted(RESERVED_NAMES.intersection(prompt.columns)):
            raise GroupwiseError(
                f"{prompt.source} has a column {hidden[0]!r}, which hides the reward argument of that name. Rename it."
            )
        for reward in self.rewards.values():
            if not self.has_an_agent:  # which may return what the row lacks
                reward.check_columns(prompt, [EPISODE] * self._has_episodes)
            reward.check_answers([prompt.columns], lambda _: prompt.source)

    def check_answers(self, rows: Sequence[Mapping[str, Any]], label: Callable[[int], str]) -> None:
        for reward in self.rewards.values():
            reward.check_answers(rows, label)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the worker processes alive from one batch to the next. At its end, no started call is left."""
        self._users += 1
        try:
            with nullcontext() if self._pool is None else self._pool.in_use():
                yield
        finally:
            self._users -= 1
            if not self._users:
                self._early.cancel(math.inf)

    @property
    def can_start_early(self) -> bool:
        return bool(self._one_at_a_time)

    def start(self, prompt: Prompt, rollout: Rollout, state: TrainerState) -> None:
        """Starts the calls that need only this rollout and leave the caller free: those in workers, and async ones."""
        if not self._users:  # a loop outside steps(): the workers must last until it scores
            self._until_scored.enter_context(self.in_use())
        for reward in self._one_at_a_time:
            # The first depends on what its group returns, and the second's environment is still closing.
            if rollout.agent_failed or (rollout.episode and reward.names_the_episode):
                continue
            for call in reward.calls([(prompt, rollout)], state):
                future = self._pool.submit(call) if self._pool and call.name in self._in_workers else self._begun(call)
                self._early.add(reward.name, prompt, rollout, state.global_step, future)

    def drop_started_before(self, step: int) -> None:
        """Cancels the calls on older rollouts, which a loop has evidently dropped."""
        self._early.cancel(step)
        if not self._early:
            self._until_scored.close()

    def __call__(self, groups: Sequence[Group], state: TrainerState) -> Scores:
        pairs, made = [(group.prompt, rollout) for group in groups for rollout in group.rollouts], Made()
        with self.in_use():
            for name, reward in self.rewards.items():
                made += self._in_the_workers(reward, pairs, state) if name in self._in_workers else ()
            calls = [
                call
                for name in self.rewards
                if name not in self._in_workers
                for call in self.rewards[name].calls(pairs, state)
            ]
            with TimeLimit(self.timeout, self.before_exit) as limit:
                here = [self._started(call, pairs, state) or self._here(call, limit) for call in calls]
            awaited = [self._awaited(*each) for each in zip(calls, here, strict=True)]
            return self._scores(made + self._finished(calls, awaited), groups)

    def try_out(self, group: Group, steps: int) -> None:
        """Scores a made-up group. That leaves out the rewards that need what only a real episode has."""
        rollout, rewards = group.rollouts[0], self.rewards
        self.rewards = {name: each for name, each in rewards.items() if each.can_be_tried(group.prompt, rollout)}
        try:
            self([group], TrainerState(0, steps))
        finally:
            self.rewards = rewards

    @property
    def _one_at_a_time(self) -> list[RewardFunction]:
        in_workers = self._in_workers - self._comparing
        return [
            each for name, each in self.rewards.items() if name in in_workers or (each.is_async and each.per_completion)
        ]

    def _started(self, call: Call, pairs: Sequence[Pair], state: TrainerState) -> Future | None:
        """Returns the future of this call if it was started during sampling."""
        if not self._early or len(call.rows) != 1:
            return None
        step = state.global_step if self.rewards[call.name].names_the_step else None
        return self._early.take(call.name, *pairs[call.rows[0]], step)

    def _finished(self, calls: Sequence[Call], outcomes: Sequence[Future | Outcome | Failure]) -> Made:
        """Waits for the futures among `outcomes`. The first failure that stops the run cancels the others."""
        futures = {each: call for call, each in zip(calls, outcomes, strict=True) if isinstance(each, Future)}
        try:
            done = {future: self._checked(futures[future], future.result()) for future in as_completed(futures)}
        finally:
            for future in futures:
                future.cancel()
        return [
            (call, done[each] if isinstance(each, Future) else each) for call, each in zip(calls, outcomes, strict=True)
        ]

    def _here(self, call: Call, limit: TimeLimit) -> Outcome | Failure:
        """Runs a call on the caller's thread, where signals work."""
        try:
            return self._checked(call, limit.call(call.name, partial(call.made, self.rewards[call.name].function)))
        except CallTimedOut:
            failure = Failure(None)
        except (Exception, SystemExit) as error:
            failure = Failure(f"raised {described(error)}", error)
        return self._checked(call, failure)

    def _in_the_workers(self, reward: RewardFunction, pairs: Sequence[Pair], state: TrainerState) -> Made:
        """Runs a reward in the workers, one completion per call, unless it turns out to compare completions."""
        if reward.name not in self._comparing:
            calls = [call for row in range(len(pairs)) for call in reward.calls(pairs, state, [row])]
            made = self._from_the_pool(calls, pairs, state)
            if reward.per_completion or not self._compares(reward, pairs, state, made):
                return made
            self._comparing.add(reward.name)
            warn(f"Reward {reward.name!r} compares completions, so one worker gets its whole batch.", on_any_rank=True)
        return self._from_the_pool(reward.calls(pairs, state), pairs, state)

    def _compares(self, reward: RewardFunction, pairs: Sequence[Pair], state: TrainerState, made: Made) -> bool:
        """Returns whether a batch reward's result for one completion depends on the others.

        It scores the most varied group in one call, and looks for a repeatable difference from the scores and metrics
        of single calls. A vote or a rank gives every lone completion the same score, so a trial in which all scores are
        equal proves nothing.
        """
        if self._trials_passed[reward.name] >= _TRIALS:
            return False
        alone = {
            call.rows[0]: reward.scores(replace(each, metrics=[])) for call, each in made if isinstance(each, Outcome)
        }
        groups = [list(rows) for _, rows in groupby(alone, lambda row: id(pairs[row][0]))]
        rows = max(groups, key=lambda rows: len({(*alone[row], pairs[row][1].text) for row in rows}), default=[])
        if len(rows) < 2:
            return False

        logged: list[tuple[str, float]] = []

        def together() -> list[float | None] | None:
            assert self._pool is not None
            outcome = self._pool.submit(*reward.calls(pairs, state, rows)).result()
            PROGRESS.tick()
            logged[:] = outcome.metrics if isinstance(outcome, Outcome) else ()
            return reward.scores(outcome) if isinstance(outcome, Outcome) else None

        if (scores := together()) not in (None, [alone[row][0] for row in rows]) and scores == together():
            return True
        apart = [
            pair for call, each in made if call.rows[0] in rows and isinstance(each, Outcome) for pair in each.metrics
        ]
        if no_means := [(name, value) for name, value in logged if not _is_mean(name, logged, apart)]:
            together()
            if no_means[0] in logged:  # a timing would have changed
                return True
        self._trials_passed[reward.name] += scores is None or len(set(scores)) > 1
        return False

    def _from_the_pool(self, calls: list[Call], pairs: Sequence[Pair], state: TrainerState) -> Made:
        assert self._pool is not None
        return self._finished(calls, [self._started(call, pairs, state) or self._pool.submit(call) for call in calls])

    def _begun(self, call: Call) -> Future:
        """Starts a call of an async function, which runs none of its code here."""
        try:
            return on_the_users_loop(self._in_its_turn(call.name, call.made(self.rewards[call.name].function)))
        except TypeError as error:  # its arguments
            (failed := Future[Failure]()).set_result(Failure(f"raised {described(error)}", error))
            return failed

    def _awaited(self, call: Call, outcome: Future | Outcome | Failure) -> Future | Outcome | Failure:
        if isinstance(outcome, Outcome) and isinstance(outcome.result, Awaitable):
            return on_the_users_loop(self._in_its_turn(call.name, outcome))
        return outcome

    async def _in_its_turn(self, name: str, outcome: Outcome) -> Outcome | Failure:
        """Awaits an async result, once the reward has fewer calls in flight than it may."""
        if name not in self._slots:
            self._slots[name] = asyncio.Semaphore(self.rewards[name].concurrency or self._concurrency)
        try:
            async with self._slots[name]:
                return await self._within_the_limit(outcome)
        finally:
            if asyncio.iscoroutine(outcome.result):
                outcome.result.close()  # it never began, of which Python would warn

    async def _within_the_limit(self, outcome: Outcome) -> Outcome | Failure:
        """Awaits an async result up to the timeout. It does not wait for the cancellation, since the call may block."""
        task, outcome.result = asyncio.create_task(without_blocking(outcome.result)), None
        try:
            await asyncio.wait([task], timeout=self.timeout)
        finally:
            is_overdue = task.cancel()
        if is_overdue:
            return Failure(None)
        if (error := asyncio.CancelledError() if task.cancelled() else task.exception()) is not None:
            return Failure(f"raised {described(error)}", error)
        return replace(outcome, result=task.result())

    def _checked(self, call: Call, outcome: Outcome | Failure) -> Outcome | Failure:
        PROGRESS.tick()
        if isinstance(outcome, Outcome):
            return outcome
        how = outcome.how or f"did not return within reward_timeout={self.timeout:g} seconds"
        if self._on_error == "stop":
            fix = "It must score any text that a model can write, or return None" if outcome.how else "Raise that"
            fix = "Fix that" if isinstance(outcome.cause, GroupwiseError) else fix  # a built-in has said what
            raise RewardError(
                f"Reward {call.name!r} {how}. {fix}. To go on, set on_reward_error to the score that such a completion "
                "gets, or to 'unscored'."
            ).caused_by(f"reward {call.name}") from outcome.cause
        return Failure(f"Reward {call.name!r} {how}")

    def _scores(self, made: Made, groups: Sequence[Group]) -> Scores:
        """Collects the calls' results into `Scores`.

        A completion left unscored by a failure loses all its scores, since a partial sum would look like a low reward.
        """
        rollouts = rollouts_of(groups)
        by_reward: dict[str, list[float | None]] = {name: [None] * len(rollouts) for name in self.rewards}
        extras: defaultdict[str, list[Any]] = defaultdict(lambda: [None] * len(rollouts))
        metrics, failed, errors = defaultdict[str, list[float]](list), set[int](), dict[str, str | None]()
        penalty = None if isinstance(self._on_error, str) else self._on_error
        for call, outcome in made:
            if isinstance(outcome, Failure):
                failed.update(call.rows)
                errors.setdefault(call.name, outcome.how)
                outcome = Outcome(len(call.rows), [penalty] * len(call.rows))
                scores = outcome.result
            else:
                scores = self.rewards[call.name].scores(outcome)
            for column, values in [
                (by_reward[call.name], scores),
                *((extras[k], v) for k, v in outcome.extras.items()),
            ]:
                for row, value in zip(call.rows, values, strict=True):
                    column[row] = value
            for name, value in outcome.metrics:
                metrics[name].append(value)
        for error in errors.values():
            consequence = "are left unscored" if penalty is None else f"score {penalty:g}"
            warn(f"{error}. Such completions {consequence}, and rewards/failed counts them.", on_any_rank=True)
        if self._environment:
            by_reward[ENVIRONMENT] = [rollout.environment_reward for rollout in rollouts]
        if self.has_an_agent:
            by_reward[AGENT] = [rollout.result.reward if rollout.result else None for rollout in rollouts]
        is_unscored = not self.has_an_agent and (penalty is None or not self._environment)
        unscored = {row for row, each in enumerate(rollouts) if each.failed and is_unscored}
        for row in unscored | (failed if penalty is None else set()):
            for column in by_reward.values():
                column[row] = None
        _score_failed_agents(by_reward, groups)
        means = {name: fmean(values) for name, values in metrics.items()}
        return Scores(by_reward, dict(extras), means, len(failed), next(iter(errors.values()), None), self.none_is_zero)


def _score_failed_agents(by_reward: Mapping[str, list[float | None]], groups: Sequence[Group]) -> None:
    """Gives a failed agent's episode, for each score that it lacks, the lowest of 0 and its group's."""
    stop = 0
    for group in groups:
        start, stop = stop, stop + len(group.rollouts)
        for row in (row for row, rollout in enumerate(group.rollouts, start) if rollout.agent_failed):
            for name, column in by_reward.items():
                given = [score for score in column[start:stop] if score is not None]
                if column[row] is None and (given or name == AGENT):
                    column[row] = min([0.0, *given])


def _is_mean(name: str, together: list[tuple[str, float]], apart: list[tuple[str, float]]) -> bool:
    """Returns whether a metric's logged mean is the same from one batch call as from single calls."""
    first, second = ([value for each, value in pairs if each == name] for pairs in (together, apart))
    return bool(second) and math.isclose(fmean(first), fmean(second), rel_tol=1e-4, abs_tol=1e-9)
