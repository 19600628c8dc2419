"""Runs the scheduler's steps on the device: the model on the paged KV cache, and the draw."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from groupwise.engine.attention import LayerCache, Layout, Part, PromptCopies, attend_in_torch, attend_in_triton, masked
from groupwise.engine.cuda_graph import GraphRecorder, padded_rows
from groupwise.engine.pictures import StepPictures
from groupwise.engine.recurrent_state import StatePool
from groupwise.engine.sampler import Draws
from groupwise.engine.scheduler import Scheduler, Step
from groupwise.engine.step_inputs import StepInputs
from groupwise.engine.tiles import PADDING, TileShape
from groupwise.model.attention.interface import Attend, Layer
from groupwise.model.backbone import Speedup
from groupwise.model.head.supports import bytes_for, unpacked
from groupwise.model.kernels.compile import PerLayerAttention
from groupwise.model.kernels.cpu.attention import PagedAttention
from groupwise.model.kernels.experts import experts_without_host_reads
from groupwise.model.moe import recorded
from groupwise.model.overrides import overridden
from groupwise.model.policy import TreePolicy
from groupwise.model.recurrent.interface import PerMixerRecurrence
from groupwise.runtime.device import mmap_zeros, send
from groupwise.types import Images

# Takes logits, a uniform draw for each row and the tokens that it has seen.
Draw = Callable[[Tensor, Tensor, Tensor | None], Draws]

LARGE_POOL = 768 << 20  # bytes. Up to this, a CPU's pool can use what the update has freed, with no page faults
_KERNEL_TILE, _TORCH_TILE = 16, 128  # tokens
_GATHERED_ON_A_CPU, _GATHERED_ELSEWHERE = 1 << 12, 1 << 16  # tokens at once. The first stay in the processor's cache
_FEWEST_ROWS = 2  # a size of 1 is a special case to the compiler, and would be compiled again
_ROWS_THAT_FILL_A_GPU = 64  # with fewer, the kernel splits each row's pages among several programs


class Drawn(NamedTuple):
    """A step's results, each (repeats, drawing rows). A row's tokens are PADDING once it has stopped."""

    tokens: np.ndarray
    logps: np.ndarray
    routes: np.ndarray  # with a last axis for the route in a mixture of experts
    kept: np.ndarray | None  # with a last axis for the bits of the tokens that passed the filters


class _Buffers(NamedTuple):
    """All that a step reads and writes on the device, beside the weights and the pool."""

    packed: Tensor
    inputs: StepInputs
    repeat: Tensor  # (1,): which row of `draws` and `results` is next
    draws: Tensor
    results: Tensor  # (repeats, rows, token and log-prob and routes)


class ModelRunner:
    """The pool's tensors and the forward passes on them, for one `Scheduler`. The model must be set up for decoding.

    Args:
        repeats: the most that a step will have.
        tracks_seen: whether `draw` needs the tokens that each row has seen.
        records_kept: whether `draw` returns the tokens that passed the filters.
        is_guided: whether some rows may draw only what `set_allowed` says.
        strict: see `GraphRecorder`.
    """

    def __init__(
        self,
        policy: TreePolicy,
        scheduler: Scheduler,
        draw: Draw,
        repeats: int,
        *,
        tracks_seen: bool,
        strict: bool,
        records_kept: bool = False,
        is_guided: bool = False,
    ) -> None:
        self._policy, self._backbone, self._scheduler, self._draw = policy, policy.backbone, scheduler, draw
        self._device, self._repeats, self._routers = policy.model.device, repeats, policy.routers
        self._draw_device = draw_device(self._device)
        self._caches: list[LayerCache] = []
        self._windows: list[int | None] = []
        self._has_kernel, self._compiles = (each in policy.speedups for each in (Speedup.KERNEL, Speedup.COMPILE))
        self._has_cpu_kernels = policy.is_on_cpu_kernels
        if self._has_kernel:
            import_module("groupwise.engine.triton_kernel")  # which registers its operator
        self._record = GraphRecorder(self._device, strict=strict) if Speedup.GRAPHS in policy.speedups else None
        self._graphs: dict[int, tuple[_Buffers, Callable[[], None]]] = {}
        self._prompts = PromptCopies(scheduler.pool.size * scheduler.pool.page_size)
        self._states = StatePool(len(scheduler.tokens), self._device) if self._backbone.is_recurrent else None
        self._shift_by_images: dict[int, int] = {}
        self._seen = None
        if tracks_seen:  # with a row for padding
            shape = len(scheduler.tokens) + 1, policy.head.layer.out_features
            self._seen = torch.zeros(shape, dtype=torch.bool, device=self._draw_device)
        slots, width = len(scheduler.tokens), bytes_for(policy.head.layer.out_features)
        bits = partial(torch.full, fill_value=255, dtype=torch.uint8, device=self._draw_device)
        self._allowed = bits((slots + 1, width)) if is_guided else None
        self._kept = bits((repeats, max(padded_rows(slots), _FEWEST_ROWS), width)) if records_kept else None

    @property
    def bytes_per_token(self) -> int:
        """Returns the size of one token's keys and values in the pool, over all layers."""
        return sum(each[0].nbytes for cache in self._caches for each in cache)

    @property
    def bytes_per_slot(self) -> int:
        """Returns the size of one sequence's recurrent state, over all layers."""
        return self._states.bytes_per_slot if self._states else 0

    def set_seen(self, slot: int, token_ids: list[int]) -> None:
        if self._seen is not None:
            self._seen[slot].zero_().index_fill_(0, send(torch.tensor(token_ids), self._draw_device), True)

    def set_allowed(self, slots: np.ndarray, masks: list[np.ndarray | None]) -> None:
        """Sets the bits of the tokens that these slots may draw next. None allows any."""
        assert self._allowed is not None
        table = np.full((len(slots), self._allowed.shape[1]), 255, np.uint8)
        for row, mask in zip(table, masks, strict=True):
            row[:] = row if mask is None else mask
        self._allowed.index_copy_(0, *(send(torch.from_numpy(each), self._draw_device) for each in (slots, table)))

    def run(self, step: Step, draws: np.ndarray, stop_ids: np.ndarray, images: Mapping[int, Images]) -> Drawn:
        """Runs a step as often as it repeats, and then reads the device once.

        `draws` are (repeats, drawing rows). `stop_ids` and `images` are by slot.
        """
        self._copy_pages(step.page_copies)
        if self._states:
            self._states.prepare(step.state_copies, step.slots[step.starts == 0])
        pictures = StepPictures(self._policy.model, step, self._scheduler, images) if images else None
        self._shift_by_images |= pictures.shifts if pictures else {}
        shifts = np.zeros(len(stop_ids), np.int64)
        for slot, each in images.items():
            shifts[slot] = self._shift_by_images.get(each.key, 0)
        only_decodes = step.only_decodes and not pictures and bool(self._caches)
        is_graphed = self._record is not None and only_decodes and len(step.drawing) == len(step.slots)
        rows = padded_rows(len(step.slots)) if is_graphed else _FEWEST_ROWS * (only_decodes and self._compiles)
        shape = self._tile_shape(is_compiled=only_decodes and self._compiles, is_graphed=is_graphed)
        inputs = StepInputs.of(step, self._scheduler, shifts, stop_ids, shape, rows)

        if is_graphed:
            buffers, again = self._graphs.get(rows) or self._graphs.setdefault(rows, self._graph(inputs))
            buffers.packed.copy_(send(inputs.packed(), self._device))
            buffers.repeat.zero_()
        else:
            buffers = self._buffers(inputs, step.repeats)
        count = len(step.drawing)
        buffers.draws[: step.repeats, :count] = send(torch.from_numpy(draws), self._draw_device)
        for repeat in range(step.repeats):
            if is_graphed:
                again()
            else:
                self._step(buffers, only_decodes, step.repeats > 1, step, None if repeat else pictures)
        results = read(buffers.results[: step.repeats, :count])
        kept = None if self._kept is None else read(self._kept[: step.repeats, :count])
        return Drawn(results[..., 0].astype(np.int64), results[..., 1], results[..., 2:].astype(np.int16), kept)

    def _tile_shape(self, *, is_compiled: bool, is_graphed: bool) -> TileShape | None:
        if self._has_cpu_kernels:  # which make their own
            return None
        if self._has_kernel:
            return TileShape(_KERNEL_TILE, fixed=is_graphed, whole=True)
        if is_compiled:  # a compiled layer takes one set of tiles for each part
            return TileShape(_TORCH_TILE)
        gathered = _GATHERED_ON_A_CPU if self._device.type == "cpu" else _GATHERED_ELSEWHERE
        return TileShape(_TORCH_TILE, gathered // self._scheduler.pool.page_size)

    def _buffers(self, inputs: StepInputs, repeats: int) -> _Buffers:
        packed, rows = send(inputs.packed(), self._device), len(inputs.slots)
        zeros = partial(torch.zeros, dtype=torch.float64, device=self._draw_device)
        results = zeros(repeats, rows, 2 + (self._routers.route_size if self._routers else 0))
        return _Buffers(packed, inputs.viewing(packed), zeros(1, dtype=torch.long), zeros(repeats, rows), results)

    def _graph(self, inputs: StepInputs) -> tuple[_Buffers, Callable[[], None]]:
        """Captures a decoding step for this many rows. It is run on padding alone, which changes nothing."""
        assert self._record is not None
        buffers = self._buffers(inputs, self._repeats)
        buffers.inputs.positions.fill_(PADDING)
        buffers.inputs.slots.fill_(len(self._scheduler.tokens))
        with overridden(experts_without_host_reads(self._policy.model)):
            return buffers, self._record(partial(self._step, buffers, True, True))

    def _step(
        self,
        buffers: _Buffers,
        only_decodes: bool,
        goes_on: bool,
        step: Step | None = None,
        pictures: StepPictures | None = None,
    ) -> None:
        """Computes the step's tokens and draws the next. With `goes_on`, those become the inputs of the next call.

        It reads no value on the host, so that a CUDA graph can capture it.
        """
        given, size = buffers.inputs, self._scheduler.pool.page_size
        is_real, at = given.positions >= 0, given.positions.clamp(min=0)
        places = torch.where(is_real, given.tables[given.sequences, at // size] * size + at % size, 0)
        layout = Layout(given.tables, given.sequences, given.positions, places, given.shared, given.own, size)
        attend: Attend = PerLayerAttention(self._attends(layout, given, only_decodes))
        if self._has_cpu_kernels:
            attend = PagedAttention(*layout[:4], size, partial(self._next_cache, iter([*self._caches])))
        positions, placed = at + given.shifts, pictures.placed if pictures else []
        if pictures:
            positions, attend = pictures.positions(positions), pictures.attention(attend, self._caches)
        elif not only_decodes and self._compiles:
            attend = partial(attend)  # only a `PerLayerAttention` itself is compiled
        recurrence = None
        if self._states and step is not None and step.counts.max() > 1:
            recurrence = PerMixerRecurrence(self._states.for_prefill(step))
        elif self._states:
            owners = torch.where(is_real, given.owners, len(self._scheduler.tokens))
            recurrence = PerMixerRecurrence(self._states.for_decoding(owners))
        with recorded(self._routers) as routed:
            hidden = self._backbone(given.token_ids.clone(), positions, attend, recurrence, placed)
        if not len(given.slots):
            return

        logits = self._policy.head.logits(hidden.index_select(0, given.last_tokens))
        if len(given.sources) > len(logits):
            logits = logits.index_select(0, given.sources)
        slots, last = given.slots.to(self._draw_device), given.last_tokens[given.sources]
        seen = None if self._seen is None else self._seen.index_select(0, slots)
        logits = logits.to(self._draw_device)
        if self._allowed is not None:
            allowed = unpacked(self._allowed.index_select(0, slots), slice(0, logits.shape[1]))
            logits = logits.masked_fill(~allowed, -math.inf)
        tokens, logps, kept = self._draw(logits, buffers.draws.index_select(0, buffers.repeat)[0], seen)
        if self._kept is not None and kept is not None:
            self._kept[:, : len(kept)].index_copy_(0, buffers.repeat, kept[None])
        if self._seen is not None:
            self._seen.view(-1).index_fill_(0, slots * self._seen.shape[1] + tokens, True)
        results = [torch.where(is_real[last].to(self._draw_device), tokens, PADDING)[:, None], logps[:, None]]
        results += [self._routers.routes(routed, last).to(self._draw_device)] if self._routers else []
        buffers.results.index_copy_(0, buffers.repeat, torch.cat([each.double() for each in results], 1)[None])
        if goes_on:
            rows = len(tokens)
            stops = (tokens[:, None] == given.stop_ids).any(1) | (given.left.sub_(1) <= 0) | ~is_real[:rows]
            given.positions[:rows] = torch.where(stops, PADDING, given.positions[:rows] + 1)
            given.token_ids[:rows] = tokens
            buffers.repeat.add_(1).remainder_(len(buffers.draws))

    def _attends(self, layout: Layout, given: StepInputs, only_decodes: bool) -> Iterator[Attend]:
        """Yields each layer's attention function for this step. A layer's pool is made at its first call."""
        parts: dict[int | None, tuple[Part, ...]] = {}
        if not (copies_prompts := only_decodes and self._device.type == "cpu"):
            self._prompts.clear()

        def bound(cache: LayerCache, window: int | None) -> Attend:
            if self._has_kernel:
                splits = min(max(_ROWS_THAT_FILL_A_GPU // len(layout.places), 1), 8)
                return partial(attend_in_triton, cache, own_memory, splits)
            if window not in parts:
                dtype, sides = cache.keys.dtype, ((given.shared, given.shared_cells), (given.own, given.own_cells))
                parts[window] = tuple(
                    Part(
                        [masked(layout, each, window, dtype, is_shared=sets is given.shared) for each in sets],
                        cells.clone(),
                    )
                    for sets, cells in sides
                )
                if copies_prompts:
                    self._prompts.follow(parts[window][0])
            shared, own = parts[window]
            if copies_prompts:
                shared = shared._replace(copies=self._prompts.of(cache))
            return partial(attend_in_torch, cache, layout.places, shared, own)

        def with_a_new_cache(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            return bound(self._new_cache(key, value, layer.window), layer.window)(query, key, value, layer)

        own_memory = _cloned(layout) if self._has_kernel else layout
        yield from map(bound, [*self._caches], self._windows)
        while True:
            yield with_a_new_cache

    def _next_cache(self, made: Iterator[LayerCache], heads: int, dim: int, window: int | None) -> LayerCache:
        """Returns a layer's pool for the CPU kernels. They read no place before it is written, so it needs no zeros."""
        if (cache := next(made, None)) is not None:
            return cache
        like, size = (
            torch.empty(heads, 0, dim, dtype=torch.float32),
            self._scheduler.pool.size * self._scheduler.pool.page_size,
        )
        fits_the_heap = size * self._policy.cache_bytes_per_token <= LARGE_POOL
        return self._new_cache(like, like, window, Tensor.new_empty if fits_the_heap else mmap_zeros)

    def _new_cache(
        self, key: Tensor, value: Tensor, window: int | None, make: Callable[..., Tensor] = mmap_zeros
    ) -> LayerCache:
        """By default it holds zeros, since a NaN would spread even from where it is masked."""
        places = (self._scheduler.pool.size + 1) * self._scheduler.pool.page_size
        self._caches.append(LayerCache(*(make(x, places, len(x), x.shape[-1]) for x in (key, value))))
        self._windows.append(window)
        return self._caches[-1]

    def _copy_pages(self, sources: Mapping[int, int]) -> None:
        if not sources:
            return
        size = self._scheduler.pool.page_size
        targets, origins = send(torch.tensor([*sources.items()]).T, self._device)
        for tensor in (each.unflatten(0, (-1, size)) for cache in self._caches for each in cache):
            tensor.index_copy_(0, targets, tensor.index_select(0, origins))


def _cloned(layout: Layout) -> Layout:
    """Copies the views, since compiled code expects each input to start its own memory."""
    shared, own = (
        [
            each._replace(tokens=each.tokens.clone(), starts=each.starts.clone(), stops=each.stops.clone(), width=0)
            for each in sets
        ]
        for sets in (layout.shared, layout.own)
    )
    tables, sequences, positions = (each.clone() for each in layout[:3])
    return Layout(tables, sequences, positions, layout.places, shared, own, layout.page_size)


def draw_device(device: torch.device) -> torch.device:
    """Returns the device to draw on. MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def read(results: Tensor) -> np.ndarray:
    """Copies a step's results to the host. It is the one place where decoding waits for the device."""
    return results.cpu().numpy()
