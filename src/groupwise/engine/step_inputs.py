"""A scheduled step as integer arrays, packed for one copy to the device."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from groupwise.engine.kv_cache import NULL_PAGE
from groupwise.engine.scheduler import Scheduler, Step
from groupwise.engine.tiles import PADDING, Tiles, TileShape, cells_of, own_tiles, shared_tiles

_SHORT_CHUNK = 32  # tokens. A longer one fills its own tiles, and gains nothing from sharing


class StepInputs(NamedTuple):
    """The inputs of a step. They are arrays on the host, and views of one tensor on the device."""

    # For each token:
    token_ids: Any
    positions: Any  # in its sequence, or PADDING
    shifts: Any  # from that to its rotary position, which pictures can lower
    sequences: Any  # its row of `tables`
    owners: Any  # its slot
    shared_cells: Any
    own_cells: Any
    # For each row that draws:
    sources: Any  # its row of the logits
    slots: Any
    left: Any  # tokens that it may still draw
    stop_ids: Any  # (rows, ids)

    last_tokens: Any  # those that get logits
    tables: Any
    shared: list[Tiles]
    own: list[Tiles]

    @classmethod
    def of(
        cls,
        step: Step,
        scheduler: Scheduler,
        shifts: np.ndarray,
        stop_ids: np.ndarray,
        shape: TileShape | None,
        rows: int,
    ) -> "StepInputs":
        """Lays out a step, padded to at least `rows` sequences. `shifts` and `stop_ids` are by slot.

        Without a `shape`, it has no tiles.
        """
        is_fixed = shape is not None and shape.fixed
        size, spare = scheduler.pool.page_size, max(rows - len(step.slots), 0)

        def padded(values: np.ndarray, fill: int = 0, count: int = spare) -> np.ndarray:
            return np.concatenate([values, np.full((count, *values.shape[1:]), fill)]) if count else values

        counts = padded(step.counts, 1)
        sequences = np.repeat(np.arange(len(counts)), counts)
        ends, slots = counts.cumsum(), padded(step.slots)[sequences]
        positions = padded(step.starts, PADDING)[sequences] + np.arange(len(sequences)) - (ends - counts)[sequences]
        stops = np.minimum((positions + step.repeats - 1) // size + 1, scheduler.tables.shape[1]) * (positions >= 0)
        tables = padded(scheduler.tables[step.slots, : None if is_fixed else max(stops.max(), 2)], NULL_PAGE)

        shared, own = list[Tiles](), list[Tiles]()
        if shape is not None:
            whole = np.minimum(scheduler.prompt_lengths[step.slots], step.starts) // size
            pages = padded(whole * (step.counts <= _SHORT_CHUNK))[sequences]
            shared = shared_tiles(np.where(pages > 0, tables[sequences, pages - 1], NULL_PAGE), pages, shape)
            own = own_tiles(counts, pages, stops, shape)

        computing, sources = np.unique(step.sources, return_inverse=True)
        if idle := spare * is_fixed:  # in a graph, padding draws too
            computing, sources = np.arange(rows), np.arange(rows)
        return cls(
            token_ids=np.where(positions >= 0, scheduler.tokens[slots, positions], 0),
            positions=positions,
            shifts=shifts[slots] * (positions >= 0),
            sequences=sequences,
            owners=slots,
            shared_cells=cells_of(shared),
            own_cells=cells_of(own),
            sources=sources,
            slots=padded(step.drawing, len(stop_ids), idle),
            left=padded((scheduler.limits - scheduler.lengths)[step.drawing], 0, idle),
            stop_ids=padded(stop_ids[step.drawing], PADDING, idle),
            last_tokens=ends[computing] - 1,
            tables=tables,
            shared=shared,
            own=own,
        )

    def packed(self) -> Tensor:
        return torch.from_numpy(np.concatenate([each.ravel() for each in self._arrays()], dtype=np.int64))

    def viewing(self, packed: Tensor) -> "StepInputs":
        """Returns these inputs as views of `packed`, which is laid out as the result of the method of that name."""
        shapes = [each.shape for each in self._arrays()]
        views = (part.view(shape) for part, shape in zip(packed.split(list(map(prod, shapes))), shapes, strict=True))
        plain: list[Any] = [next(views) for _ in self[:-2]]
        plain += ([Tiles(next(views), next(views), next(views), each.width) for each in sets] for sets in self[-2:])
        return StepInputs(*plain)

    def _arrays(self) -> Iterator[np.ndarray]:
        yield from self[:-2]
        yield from (array for tiles in (*self.shared, *self.own) for array in tiles[:3])
