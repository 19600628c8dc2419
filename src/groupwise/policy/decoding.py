"""Token-by-token forward passes for the sampler. A prompt's keys and values are kept once for its whole group."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from groupwise.policy.attention import Attend, Layer, bias
from groupwise.policy.backbone import Backbone, Speedup
from groupwise.policy.compiled import InTurn
from groupwise.policy.device import send
from groupwise.policy.head import Head
from groupwise.policy.replay import Replay
from groupwise.policy.step_attention import LayerCache, Layout, Masks, attend_in_step
from groupwise.policy.tree import PrefixTree, TokenIds

_FEWEST = 2  # a size of 1 is a special case to the compiler, and would be compiled again
_FEWEST_RECORDED_SLOTS, _FEWEST_RECORDED_COLUMNS = 8, 128


class TreeDecoding:
    """Branches that grow from prompts in step. It starts with one branch a prompt; `logits` has a row a branch.

    Args:
        members: for each prompt, the most branches that it will have.
        prefills: the prompts' numbers, in the micro-batches in which they are computed.
    """

    def __init__(
        self,
        backbone: Backbone,
        head: Head,
        prompts: Sequence[TokenIds],
        members: Sequence[int],
        max_steps: int,
        prefills: Sequence[list[int]],
    ) -> None:
        self._backbone, self._head, self._device = backbone, head, backbone.model.device
        self._lengths, self._members = [len(prompt) for prompt in prompts], max(members)
        self._slots, self._columns = max(sum(members), _FEWEST), max(max_steps, _FEWEST)
        self._caches: list[LayerCache] = []
        self._windows: list[int | None] = []
        self._branch_prompts = list(range(len(prompts)))
        self._branch_slots = list(range(len(prompts)))
        self._steps = 0
        self._replay = Replay(self._device) if Speedup.GRAPHS in backbone.speedups else None
        self._prompt_lengths = torch.tensor(self._lengths, device=self._device)

        last = torch.cat([self._prefill([prompts[number] for number in part], part) for part in prefills])
        self.logits = head.logits(last[torch.tensor([number for part in prefills for number in part]).argsort()])

    @property
    def bytes_per_token(self) -> int:
        return sum(x[0, :, 0].nbytes for cache in self._caches for x in (cache.prompt_keys, cache.prompt_values))

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        """New branch i is old branch `parents[i]` followed by `tokens[i]`. Branches without a child are dropped."""
        self._branch_prompts = [self._branch_prompts[parent] for parent in parents]
        self._branch_slots = self._move([self._branch_slots[parent] for parent in parents])
        slots, columns = self._shapes(len(parents))
        step, inputs = partial(self._step, slots, columns), self._inputs(tokens, slots)
        if self._replay is None:
            logits = step(send(inputs, self._device))
        else:
            logits = self._replay(step, (slots, columns), inputs)
        self.logits = logits[: len(parents)]
        self._steps += 1

    def _prefill(self, prompts: list[TokenIds], numbers: list[int]) -> Tensor:
        """Keeps the prompts' keys and values, and returns their last hidden states."""
        tree = PrefixTree.of(prompts)
        attend, caches = self._backbone.tree_attention(tree), iter(self._caches.copy())
        paths = pad_sequence(tree.paths, batch_first=True).to(self._device)
        rows = torch.tensor(numbers, device=self._device)

        def attend_and_keep(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            cache = next(caches, None) or self._add_cache(key, value, layer)
            cache.prompt_keys[rows, :, : paths.shape[1]] = key[:, paths].transpose(0, 1)
            cache.prompt_values[rows, :, : paths.shape[1]] = value[:, paths].transpose(0, 1)
            return attend(query, key, value, layer)

        hidden = self._backbone(tree.token_ids, tree.positions, attend_and_keep)
        return hidden[[int(path[-1]) for path in tree.paths]]

    def _add_cache(self, key: Tensor, value: Tensor, layer: Layer) -> LayerCache:
        # Zeros, since a masked NaN would still be read. Reading every column would be another special case.
        sizes = (len(self._lengths), max(self._lengths)), (self._slots, self._columns + 1)
        cache = LayerCache(
            *(x.new_zeros(rows, len(x), size, x.shape[-1]) for rows, size in sizes for x in (key, value))
        )
        self._caches.append(cache)
        self._windows.append(layer.window)
        return cache

    def _move(self, sources: list[int]) -> list[int]:
        """Give the branches the first slots, copying only those that fork or lie past the end."""
        heirs = {source: branch for branch, source in enumerate(sources) if source < len(sources)}
        holes = [slot for slot in range(len(sources)) if slot not in heirs]
        movers = [branch for branch, source in enumerate(sources) if heirs.get(source) != branch]
        if movers and self._steps:
            moves = torch.tensor([[sources[branch] for branch in movers], holes])
            origin, target = send(moves, self._device)
            for cache in self._caches:
                for own in (cache.keys[:, :, : self._steps], cache.values[:, :, : self._steps]):
                    own.index_copy_(0, target, own.index_select(0, origin))
        moved = dict(zip(movers, holes, strict=True))
        return [moved.get(branch, source) for branch, source in enumerate(sources)]

    def _shapes(self, branches: int) -> tuple[int, int]:
        """The slots and columns that a step computes. Recorded steps round both up, so that shapes rarely change."""
        slots, columns = max(branches, _FEWEST), max(self._steps + 1, _FEWEST)
        if self._replay is not None:
            slots = max(1 << (slots - 1).bit_length(), _FEWEST_RECORDED_SLOTS)
            columns = max(1 << (columns - 1).bit_length(), _FEWEST_RECORDED_COLUMNS)
        return min(slots, self._slots), min(columns, self._columns)

    def _inputs(self, tokens: Sequence[int], slots: int) -> Tensor:
        """All that changes from step to step, in one tensor for one copy to the device. Spare slots get zeros."""
        token_ids, positions, cells, branch_slots = ([0] * slots for _ in range(4))
        grid, taken = [0] * (len(self._lengths) * self._members), Counter[int]()
        for branch, (prompt, slot) in enumerate(zip(self._branch_prompts, self._branch_slots, strict=True)):
            token_ids[slot], positions[slot] = tokens[branch], self._lengths[prompt] + self._steps
            cells[slot] = prompt * self._members + taken[prompt]
            grid[cells[slot]] = branch_slots[branch] = slot
            taken[prompt] += 1
        return torch.tensor([*token_ids, *positions, *cells, *branch_slots, *grid, self._steps])

    def _step(self, slots: int, columns: int, inputs: Tensor) -> Tensor:
        """Reads no value on the host, and no attribute that `advance` changes."""
        sizes = [slots] * 4 + [len(self._lengths) * self._members, 1]
        token_ids, positions, cells, branch_slots, grid, column = inputs.split(sizes)
        # Copies, since compiled code expects each input to start its own memory.
        layout = Layout(column.clone(), grid.view(-1, self._members).clone(), cells.clone())
        hidden = self._backbone(token_ids, positions, InTurn(self._attends(layout, columns)))
        return self._head.logits(hidden.index_select(0, branch_slots))

    def _attends(self, layout: Layout, columns: int) -> Iterator[Attend]:
        # How far back each key lies from the new token.
        own = layout.column - torch.arange(columns, device=self._device)[None]
        in_prompt = self._prompt_lengths[:, None] - torch.arange(max(self._lengths), device=self._device)
        keys = (in_prompt + layout.column, in_prompt > 0), (own, own >= 0)

        def masks(window: int | None) -> Masks:
            visible = (exists if window is None else exists & (distance < window) for distance, exists in keys)
            return Masks(*(bias(each[:, None, None], self._caches[0].keys.dtype) for each in visible))

        by_window = {window: masks(window) for window in set(self._windows)}
        for cache, window in zip(self._caches, self._windows, strict=True):
            yield partial(attend_in_step, cache, layout, by_window[window])
