"""The built-in engine: takes requests at any time, and samples them through the scheduler and the model runner."""

from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

import numpy as np
import torch

from groupwise.calling import PROGRESS
from groupwise.engine.constraints.guide import Guide
from groupwise.engine.kv_cache import PagePool
from groupwise.engine.model_runner import LARGE_POOL, Draw, ModelRunner, draw_device
from groupwise.engine.request import Request
from groupwise.engine.sampler import NotFinite, draw, draw_on_cpu_kernels
from groupwise.engine.sampling_params import SamplingParams
from groupwise.engine.scheduler import Scheduler
from groupwise.engine.tiles import PADDING
from groupwise.errors import GroupwiseError, warn
from groupwise.model.head.supports import encoded
from groupwise.model.policy import TreePolicy
from groupwise.runtime.device import is_out_of_memory, release_freed_memory, send
from groupwise.types import FORCED, Images, Metrics

_STEPS_BETWEEN_READS, _WITH_SUPPORTS = 16, 4  # on CUDA. A support takes an eighth of a byte for each token there is


def page_size(device: torch.device) -> int:
    """Returns the tokens in a page. A CPU pays more for those at a prompt's end, which its group cannot share."""
    return 8 if device.type == "cpu" else 16


@dataclass
class EngineLimits:
    """What bounds the engine's memory. Running out of memory lowers all three."""

    kv_cache_tokens: int
    rows: int  # in flight, each of which has logits over the whole vocabulary
    prefill_tokens: int  # in one step
    is_asked_for: bool = False  # whether the user has set `kv_cache_tokens`


@dataclass
class EngineStats:
    """Counts of the engine's work."""

    steps: int = 0
    rows: int = 0  # summed over the steps
    preemptions: int = 0
    peak_usage: float = 0.0  # of the pool

    def __add__(self, other: "EngineStats") -> "EngineStats":
        sums = self.steps + other.steps, self.rows + other.rows, self.preemptions + other.preemptions
        return EngineStats(*sums, max(self.peak_usage, other.peak_usage))

    def metrics(self) -> Metrics:
        return {
            "perf/rows_in_flight": self.rows / self.steps,
            "perf/decoding_steps": self.steps,
            "perf/preemptions": self.preemptions,
            "perf/kv_cache_usage": self.peak_usage,
        }


@dataclass(frozen=True)
class EngineOptions:
    """What only the start-up trials and the tests set."""

    draw: Draw | None = None
    repeats: int | None = None
    strict: bool = False
    runner: Callable[..., ModelRunner] = ModelRunner


@dataclass
class _Batch:
    """The running batch: the scheduler, the pool, and what is kept for each slot."""

    scheduler: Scheduler
    runner: ModelRunner
    longest: int
    draws: np.ndarray  # (slots, positions), as are the next two
    logps: np.ndarray
    routes: np.ndarray
    stop_ids: np.ndarray  # (slots, ids)
    supports: np.ndarray | None  # (slots, positions) of bytes, if any may be narrowed
    guides: dict[int, Guide] = field(default_factory=dict)
    requests: dict[int, Request] = field(default_factory=dict)
    images: dict[int, Images] = field(default_factory=dict)
    with_stop_strings: set[int] = field(default_factory=set)


class BuiltinEngine:
    """An engine on the policy's own weights, which must be set up for decoding and not change while it is open.

    A request's tokens stay in the batch's arrays until its turn ends or the engine closes.

    Args:
        rows: about how many requests will want their tokens cached at a time. The pool is no larger than they need.
        version: recorded for each token, if the weights can change while a request is unfinished.
    """

    def __init__(
        self,
        policy: TreePolicy,
        limits: EngineLimits,
        stats: EngineStats,
        settings: SamplingParams,
        rows: int,
        version: int | None = None,
        options: EngineOptions | None = None,
    ) -> None:
        options = options or EngineOptions()
        self._policy, self._limits, self._stats, self._settings = policy, limits, stats, settings
        self._rows, self._version, self._options, self._device = rows, version, options, policy.model.device
        self._page_size = page_size(self._device)
        self._is_guided = settings.constraint is not None or settings.thinking_budget is not None
        on_cuda = _WITH_SUPPORTS if settings.corrects_filters else _STEPS_BETWEEN_READS
        # A guide needs each token before it can say which may follow.
        self._repeats = 1 if self._is_guided else options.repeats or (on_cuda if self._device.type == "cuda" else 1)
        self._waiting: list[tuple[int, int, Request]] = []
        self._arrivals, self._longest, self._most_stop_ids = count(), 0, 0
        self._has_made_room = self._device.type != "cpu"
        self.batch: _Batch | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or (self.batch and self.batch.requests))

    def add(self, request: Request) -> None:
        prompt, limits = request.prompt, self._limits
        if self._policy.no_images_reason and prompt.images:
            raise GroupwiseError(
                f"On the prefix tree this model takes no pictures, because {self._policy.no_images_reason}. For the "
                "fallback, the training data needs a row with one: in a stream, the first."
            )
        longest = len(prompt.token_ids) + self._settings.max_new_tokens
        if limits.is_asked_for and longest > limits.kv_cache_tokens:
            raise GroupwiseError(
                f"{prompt.source} and its completion may take {longest:,} tokens, and the KV cache holds "
                f"{limits.kv_cache_tokens:,}. Raise kv_cache_tokens, or lower max_new_tokens or max_prompt_length."
            )
        if self.batch and (longest > self.batch.longest or len(request.stop.ids) > self.batch.stop_ids.shape[1]):
            self._suspend()
            longest += longest // 2  # so that this stays rare
        if request.make_guide is not None and not self._is_guided:
            self._suspend()
            self._is_guided, self._repeats = True, 1
        self._longest, self._most_stop_ids = (
            max(self._longest, longest),
            max(self._most_stop_ids, len(request.stop.ids)),
        )
        heappush(self._waiting, (request.order, next(self._arrivals), request))

    def step(self) -> list[Request]:
        """Runs the next step, and returns the requests whose turn it has ended.

        If it runs out of memory, the requests keep their tokens, and go on under lower limits.
        """
        try:
            return self._step()
        except RuntimeError as error:
            limits, rows = self._limits, len(self.batch.requests) if self.batch else 0
            if not is_out_of_memory(error):
                raise
            if rows <= 1 and limits.prefill_tokens == 1:
                raise GroupwiseError(
                    "Out of memory with one completion at a time. Lower max_new_tokens or max_prompt_length, or use a "
                    "smaller model."
                ) from error
        # Outside the except block, the failed step's tensors have been freed.
        pool = min(limits.kv_cache_tokens, self.batch.scheduler.pool.size * self._page_size if self.batch else 1 << 62)
        limits.kv_cache_tokens, limits.is_asked_for = pool * 3 // 4, False
        limits.rows, limits.prefill_tokens = max(rows // 2, 1), max(limits.prefill_tokens // 2, 1)
        warn(
            f"Out of memory: sampling goes on with kv_cache_tokens={limits.kv_cache_tokens} and {limits.rows} rows at "
            "a time. The completions are the same.",
            on_any_rank=True,
        )
        self._suspend()
        return []

    def close(self) -> None:
        """Gives unfinished requests the tokens that they have drawn, and frees the pool."""
        self._suspend()
        self._waiting.clear()

    def _step(self) -> list[Request]:
        batch = self.batch = self.batch or self._new_batch()
        scheduler, stats = batch.scheduler, self._stats
        # A few at a time would each take a step with a prefill, and be parted from their group.
        if scheduler.free_slots >= min(len(self._waiting), len(scheduler.tokens) // 8):
            for _ in range(min(scheduler.free_slots, len(self._waiting))):
                self._seat(batch, heappop(self._waiting)[2])
        preemptions, step = scheduler.preemptions, scheduler.schedule()
        self._make_room(scheduler)
        slots = step.drawing
        places = slots, scheduler.lengths[slots] + np.arange(step.repeats)[:, None]
        if self._is_guided:
            self._guide(batch, slots)
        drawn = batch.runner.run(step, batch.draws[places], batch.stop_ids, batch.images)
        PROGRESS.tick()

        is_drawn = drawn.tokens != PADDING
        if np.isnan(drawn.logps[is_drawn]).any():
            raise NotFinite
        counts = is_drawn.sum(0)
        has_ended = scheduler.lengths[slots] + counts == scheduler.limits[slots]
        has_ended |= (drawn.tokens[counts - 1, np.arange(len(slots)), None] == batch.stop_ids[slots]).any(1)
        for row in np.flatnonzero(np.isin(slots, [*batch.with_stop_strings])) if batch.with_stop_strings else ():
            if kept := self._until_a_stop_string(batch, int(slots[row]), drawn.tokens[: counts[row], row].tolist()):
                counts[row], has_ended[row] = kept, True
        batch.logps[places], batch.routes[places] = drawn.logps, drawn.routes
        if drawn.kept is not None and batch.supports is not None:
            passed = np.array(encoded(drawn.kept.reshape(-1, drawn.kept.shape[2])), object).reshape(drawn.tokens.shape)
            is_forced = (batch.supports[places] == FORCED) & self._is_guided
            batch.supports[places] = np.where(is_forced, batch.supports[places], passed)
        for slot, token in zip(slots.tolist(), drawn.tokens[0].tolist(), strict=True) if batch.guides else ():
            if slot in batch.guides:
                batch.guides[slot].advance(token)
        stats.steps, stats.rows = stats.steps + step.repeats * bool(len(slots)), stats.rows + int(counts.sum())
        stats.preemptions += scheduler.preemptions - preemptions
        used = (scheduler.pool.size - scheduler.pool.available) * self._page_size
        stats.peak_usage = max(stats.peak_usage, min(used / max(self._limits.kv_cache_tokens, 1), 1))
        scheduler.append(slots, drawn.tokens, counts)

        ended = []
        for slot in sorted(slots[has_ended].tolist(), key=lambda slot: batch.requests[slot].order):
            ended.append(request := self._unseated(batch, slot))
            scheduler.remove(slot, comes_back=request.is_an_episode)
        return ended

    def _make_room(self, scheduler: Scheduler) -> None:
        """Frees a CPU's heap once much of the pool is in use. Not before, since the update must fault it in again."""
        if not self._has_made_room:
            touched = int(scheduler.tables.max()) * self._page_size * self._policy.cache_bytes_per_token
            if touched > LARGE_POOL:
                release_freed_memory()
                self._has_made_room = True

    def _guide(self, batch: _Batch, slots: np.ndarray) -> None:
        """Tells the runner what these slots may draw, and records that as their supports."""
        assert batch.supports is not None
        allowed = [batch.guides[slot].allowed() if slot in batch.guides else (None, b"") for slot in slots.tolist()]
        batch.runner.set_allowed(slots, [mask for mask, _ in allowed])
        batch.supports[slots, batch.scheduler.lengths[slots]] = np.array([support for _, support in allowed], object)

    def _new_batch(self) -> _Batch:
        limits, settings, policy, size = self._limits, self._settings, self._policy, self._page_size
        slots, longest = min(limits.rows, self._rows), self._longest + -self._longest % size
        tokens = max(min(limits.kv_cache_tokens, self._rows * longest), longest)
        if self._device.type == "cuda":  # the update's blocks are of other sizes
            torch.cuda.empty_cache()
        pool, stateful = PagePool(tokens // size, size), policy.backbone.is_recurrent
        scheduler = Scheduler(pool, slots, longest, limits.prefill_tokens, self._repeats, stateful=stateful)
        ids = self._waiting[0][2].banned
        banned = send(torch.tensor(ids), draw_device(self._device)) if ids else None
        own_draw = draw_on_cpu_kernels if policy.is_on_cpu_kernels else draw
        runner = self._options.runner(
            policy,
            scheduler,
            self._options.draw or (lambda logits, draws, seen: own_draw(logits, draws, settings, banned, seen)),
            self._repeats,
            tracks_seen=settings.repetition_penalty != 1,
            strict=self._options.strict,
            records_kept=settings.corrects_filters,
            is_guided=self._is_guided,
        )
        routers, shape = policy.routers, scheduler.tokens.shape
        routes = np.zeros((*shape, routers.route_size if routers else 0), np.int16)
        stop_ids = np.full((slots, max(self._most_stop_ids, 1)), PADDING)
        supports = np.empty(shape, object) if self._is_guided or settings.corrects_filters else None
        return _Batch(scheduler, runner, longest, np.zeros(shape), np.zeros(shape), routes, stop_ids, supports)

    def _seat(self, batch: _Batch, request: Request) -> None:
        prompt, left = request.prompt, request.stop.tokens_left(len(request.token_ids), request.turn_start)
        tokens = [*(prompt.images.keyed(prompt.token_ids) if prompt.images else prompt.token_ids), *request.token_ids]
        slot = batch.scheduler.add(tokens, len(prompt.token_ids), len(tokens) + left, request.order)
        batch.requests[slot] = request
        batch.draws[slot, len(tokens) : len(tokens) + left] = request.draws(left)
        batch.stop_ids[slot] = PADDING
        batch.stop_ids[slot, : len(request.stop.ids)] = [*request.stop.ids]
        batch.runner.set_seen(slot, [*prompt.token_ids, *request.token_ids])
        if guide := request.guide():
            batch.guides[slot] = guide
        if prompt.images:
            batch.images[slot] = prompt.images
        if request.stop.strings:
            batch.with_stop_strings.add(slot)

    def _unseated(self, batch: _Batch, slot: int) -> Request:
        """Takes a request out of the batch, with the tokens that it has drawn there."""
        request = batch.requests.pop(slot)
        batch.images.pop(slot, None)
        batch.guides.pop(slot, None)
        batch.with_stop_strings.discard(slot)
        new = slot, slice(len(request.prompt.token_ids) + len(request.token_ids), batch.scheduler.lengths[slot])
        routes = [each.tobytes() for each in batch.routes[new]] if batch.routes.shape[2] else []
        supports = [] if batch.supports is None else batch.supports[new].tolist()
        request.extend(batch.scheduler.tokens[new].tolist(), batch.logps[new].tolist(), routes, self._version, supports)
        return request

    def _until_a_stop_string(self, batch: _Batch, slot: int, new: list[int]) -> int | None:
        """Returns how many of a slot's `new` tokens it takes to complete a stop string, if they do."""
        request, length = batch.requests[slot], batch.scheduler.lengths[slot]
        start = max(len(request.prompt.token_ids) + request.turn_start, length - request.stop.longest_string)
        return request.stop.tokens_to_a_string(batch.scheduler.tokens[slot, start:length].tolist(), new)

    def _suspend(self) -> None:
        """Puts the running requests back among the waiting ones, and frees the pool."""
        if self.batch is None:
            return
        for slot in [*self.batch.requests]:
            request = self._unseated(self.batch, slot)
            heappush(self._waiting, (request.order, next(self._arrivals), request))
        self.batch = None
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
