"""The KV cache's bookkeeping on the host: which branch has which slot, and where a decode step's tokens go."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Branch(NamedTuple):
    """A sequence being decoded: the index of its prompt, and the slot of the KV cache that holds its later tokens."""

    prompt: int
    slot: int
    length: int  # of its own tokens in the cache


class StepInputs(NamedTuple):
    """The inputs of one decode step: lists of integers on the host, and tensors on the device.

    `Layout` in engine/attention.py gives the tokens' order.
    """

    token_ids: Any
    positions: Any
    slots: Any
    columns: Any
    logits: Any  # the slots in the order of their branches
    prompt_grid: Any
    prompt_cells: Any
    taking_several: Any  # the slots that take more than one token
    earlier_grid: Any
    earlier_cells: Any


def assigned_slots(sources: Sequence[int], computed: Sequence[bool]) -> list[int]:
    """Returns a slot for each branch, given its parent's slot in `sources`. The `computed` branches get the first.

    A branch moves only if it forks, or if its slot is on the wrong side of that boundary.
    """
    first = sum(computed)
    heirs = {source: branch for branch, source in enumerate(sources) if (source < first) == computed[branch]}
    free = {
        True: (slot for slot in range(first) if slot not in heirs),
        False: (slot for slot in range(first, len(sources)) if slot not in heirs),
    }
    return [
        source if heirs.get(source) == branch else next(free[computed[branch]]) for branch, source in enumerate(sources)
    ]


def step_inputs(
    branches: Sequence[Branch],
    moving: Sequence[tuple[Branch, Sequence[int]]],
    slot_count: int,
    first_positions: Sequence[int],
    members: int,
) -> StepInputs:
    """Builds a decode step's inputs. `moving` pairs each branch that is computed with the tokens that it takes.

    Spare slots get token 0. One that holds a waiting branch writes it just past that branch's end, where it does no
    harm.
    """
    token_ids, positions, columns = ([0] * slot_count for _ in range(3))
    slots = list(range(slot_count))
    for branch in branches:
        if branch.slot < slot_count:
            columns[branch.slot] = branch.length

    by_prompt: list[list[int]] = [[] for _ in first_positions]
    earlier_by_slot: dict[int, range] = {}
    for (prompt, slot, length), (*earlier, newest) in moving:
        token_ids[slot], columns[slot] = newest, length + len(earlier)
        positions[slot] = first_positions[prompt] + columns[slot]
        by_prompt[prompt].append(slot)
        if earlier:
            earlier_by_slot[slot] = range(len(token_ids), len(token_ids) + len(earlier))
            by_prompt[prompt] += earlier_by_slot[slot]
            token_ids += earlier
            slots += [slot] * len(earlier)
            columns += range(length, length + len(earlier))
            positions += range(positions[slot] - len(earlier), positions[slot])

    logits = [branch.slot for branch, _ in moving] + [0] * (slot_count - len(moving))
    prompt_grid, prompt_cells = _grid(by_prompt, members, range(len(token_ids)))
    earlier_grid, earlier_cells = _grid(list(earlier_by_slot.values()), 0, range(slot_count, len(token_ids)))
    taking = list(earlier_by_slot)
    return StepInputs(
        token_ids, positions, slots, columns, logits, prompt_grid, prompt_cells, taking, earlier_grid, earlier_cells
    )


def _grid(rows: Sequence[Sequence[int]], least_width: int, tokens: range) -> tuple[list[int], list[int]]:
    """Returns the rows padded to one width and flattened, and the index of each of `tokens` in the result."""
    width = max([least_width, *map(len, rows)])
    cells = {token: number * width + cell for number, row in enumerate(rows) for cell, token in enumerate(row)}
    flat = [token for row in rows for token in (*row, *[0] * (width - len(row)))]
    return flat, [cells.get(token, 0) for token in tokens]
