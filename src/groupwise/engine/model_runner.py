"""Runs the built-in engine's prefill and decode steps. A prompt's KV cache is stored once for its whole group."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from groupwise.engine.attention import Grid, LayerCache, Layout, Masks, attend_in_step
from groupwise.engine.cuda_graph import CudaGraphRunner
from groupwise.engine.kv_cache import Branch, StepInputs, assigned_slots, step_inputs
from groupwise.errors import GroupwiseError
from groupwise.model.attention.interface import Attend, Layer, bias
from groupwise.model.backbone import Backbone, Speedup
from groupwise.model.kernels.compile import PerLayerAttention
from groupwise.model.lm_head import Head
from groupwise.model.moe import Routers, recorded
from groupwise.model.policy import Row, TreePolicy
from groupwise.model.prefix_tree import PrefixTree, TokenIds
from groupwise.runtime.device import mmap_zeros, release_freed_memory, send
from groupwise.types import Images

_LARGE_CACHE = 512 << 20  # from this size, the heap's free pages are handed back to make room for it
_MIN_SIZE = 2  # a size of 1 is a special case to the compiler, and would be compiled again
_MIN_GRAPH_SLOTS, _MIN_GRAPH_COLUMNS = 8, 128


class ModelRunner:
    """The KV cache and forward passes for one batch of prompts, and for the branches that grow from them.

    Creating it runs the prefill, which leaves one branch a prompt. `logits` has a row for each branch.

    Args:
        members: for each prompt, the most branches that it will have.
        max_steps: the most tokens that a branch will take.
        prefills: the prompts' indices, grouped into the micro-batches of the prefill.
    """

    def __init__(
        self,
        backbone: Backbone,
        head: Head,
        prompts: Sequence[Row],
        members: Sequence[int],
        max_steps: int,
        prefills: Sequence[list[int]],
        routers: Routers | None,
    ) -> None:
        self._backbone, self._head, self._device = backbone, head, backbone.model.device
        self._lengths, self._members = [len(row.prompt) for row in prompts], max(members)
        self._slots, self._columns = max(sum(members), _MIN_SIZE), max(max_steps, _MIN_SIZE)
        self._caches: list[LayerCache] = []
        self._layer_kinds: list[tuple[int | None, int]] = []  # sliding window, and query heads per KV head
        self._branches = [Branch(prompt=number, slot=number, length=0) for number in range(len(prompts))]
        self._graph_runner = CudaGraphRunner(self._device) if Speedup.GRAPHS in backbone.speedups else None
        self._prompt_lengths = torch.tensor(self._lengths, device=self._device)
        self._next_positions = list(self._lengths)  # lower if an image's positions count by row and column
        self._routers = routers
        self._routes = torch.zeros(
            self._slots, len(routers.modules) if routers else 0, dtype=torch.int16, device=self._device
        )

        last = torch.cat([self._prefill([prompts[number] for number in part], part) for part in prefills])
        self.logits = head.logits(last[torch.tensor([number for part in prefills for number in part]).argsort()])

    @property
    def bytes_per_token(self) -> int:
        """Returns the size of one token's keys and values in the KV cache, over all layers."""
        return sum(x[0, :, 0].nbytes for cache in self._caches for x in (cache.prompt_keys, cache.prompt_values))

    @property
    def routes(self) -> list[bytes]:
        """Returns, for each row of `logits`, a hash of its last token's experts. Empty for a dense model."""
        return [row.tobytes() for row in self._routes[: len(self.logits)].cpu().numpy()] if self._routers else []

    def advance(self, parents: Sequence[int], runs: Sequence[Sequence[int]]) -> None:
        """Runs a decode step, in which new branch i is old branch `parents[i]` followed by the tokens `runs[i]`.

        Old branches without a child are dropped. A branch with an empty run waits: it keeps its KV cache, is not
        computed, and has no row in `logits`.
        """
        self._branches = self._moved([self._branches[parent] for parent in parents], [bool(run) for run in runs])
        moving = [(branch, run) for branch, run in zip(self._branches, runs, strict=True) if run]
        slots, columns = self._shapes(len(moving), max(branch.length + len(run) for branch, run in moving))
        inputs, sizes = self._inputs(moving, slots)
        step = partial(self._step, sizes, columns)
        if self._graph_runner is None or any(len(run) > 1 for run in runs):
            logits = step(send(inputs, self._device))
        else:
            logits = self._graph_runner(step, (slots, columns), inputs)
        self.logits = logits[: len(moving)]
        self._branches = [b._replace(length=b.length + len(run)) for b, run in zip(self._branches, runs, strict=True)]

    def _prefill(self, prompts: list[Row], numbers: list[int]) -> Tensor:
        """Writes the prompts' keys and values to the KV cache, and returns each prompt's last hidden state."""
        tree = PrefixTree.of([row.prompt for row in prompts])
        attend, caches = self._backbone.tree_attention(tree), iter(self._caches.copy())
        paths = pad_sequence(tree.paths, batch_first=True).to(self._device)
        rows = torch.tensor(numbers, device=self._device)

        def attend_and_keep(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            cache = next(caches, None) or self._add_cache(query, key, value, layer)
            cache.prompt_keys[rows, :, : paths.shape[1]] = key[:, paths].transpose(0, 1)
            cache.prompt_values[rows, :, : paths.shape[1]] = value[:, paths].transpose(0, 1)
            return attend(query, key, value, layer)

        tokens, positions = self._backbone.inputs(tree, [row.images for row in prompts])
        last = [int(path[-1]) for path in tree.paths]
        for number, node in zip(numbers, last, strict=True):
            self._next_positions[number] = int(positions[..., node].max()) + 1
        with recorded(self._routers) as routed:
            hidden = self._backbone(tokens, positions, attend_and_keep)
        if self._routers:
            self._routes[rows] = self._routers.routes(routed, torch.tensor(last, device=self._device))
        return hidden[last]

    def _add_cache(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> LayerCache:
        # Zeros, since a masked NaN would still be read. The spare column keeps a step from reading all of them,
        # which would be another special case to the compiler.
        sizes = (len(self._lengths), max(self._lengths)), (self._slots, self._columns + 1)
        cache = LayerCache(
            *(mmap_zeros(x, rows, len(x), size, x.shape[-1]) for rows, size in sizes for x in (key, value))
        )
        self._caches.append(cache)
        self._layer_kinds.append((layer.window, len(query) // len(key)))
        return cache

    def _moved(self, branches: list[Branch], computed: list[bool]) -> list[Branch]:
        """Gives each branch a slot of its own, and copies the KV cache of those that fork or change slots."""
        slots = assigned_slots([branch.slot for branch in branches], computed)
        moves = [(branch, slot) for branch, slot in zip(branches, slots, strict=True) if branch.slot != slot]
        if width := max((branch.length for branch, _ in moves), default=0):
            origin, target = send(torch.tensor([(branch.slot, slot) for branch, slot in moves]).T, self._device)
            for cache in self._caches:
                for own in (cache.keys[:, :, :width], cache.values[:, :, :width]):
                    own.index_copy_(0, target, own.index_select(0, origin))
        return [branch._replace(slot=slot) for branch, slot in zip(branches, slots, strict=True)]

    def _shapes(self, branches: int, longest: int) -> tuple[int, int]:
        """Returns how many slots and columns a step computes. CUDA graphs round both up, so shapes rarely change."""
        slots, columns = max(branches, _MIN_SIZE), max(longest, _MIN_SIZE)
        if self._graph_runner is not None:
            slots = max(1 << (slots - 1).bit_length(), _MIN_GRAPH_SLOTS)
            columns = max(1 << (columns - 1).bit_length(), _MIN_GRAPH_COLUMNS)
        return min(slots, self._slots), min(columns, self._columns)

    def _inputs(self, moving: list[tuple[Branch, Sequence[int]]], slots: int) -> tuple[Tensor, list[int]]:
        """Returns a step's inputs packed into one tensor, for a single copy to the device, and the parts' sizes."""
        parts = step_inputs(self._branches, moving, slots, self._next_positions, self._members)
        return torch.tensor([value for part in parts for value in part]), [len(part) for part in parts]

    def _step(self, sizes: list[int], read: int, inputs: Tensor) -> Tensor:
        """Runs one decode step on the device, and returns its logits.

        So that a CUDA graph can capture it, it reads no tensor's value on the host, and no attribute that `advance`
        changes.
        """
        # Copies, since compiled code expects each input to start its own memory.
        given = StepInputs(*(part.clone() for part in inputs.split(sizes)))
        by_prompt = Grid(given.prompt_grid.view(len(self._lengths), -1), given.prompt_cells)
        earlier = None
        if taking := len(given.taking_several):
            earlier = Grid(given.earlier_grid.view(taking, -1), given.earlier_cells)
        attend = PerLayerAttention(
            self._attends(Layout(given.slots, given.columns, by_prompt, earlier), len(given.logits), read)
        )
        # Steps that prefill a reply are too rare to repay compiling, which only an `PerLayerAttention` itself gets.
        with recorded(self._routers) as routed:
            hidden = self._backbone(given.token_ids, given.positions, attend if earlier is None else attend.__call__)
        if self._routers:
            self._routes[: len(given.logits)] = self._routers.routes(routed, given.logits)
        return self._head.logits(hidden.index_select(0, given.logits))

    def _attends(self, layout: Layout, slots: int, read: int) -> Iterator[Attend]:
        """Yields each layer's attention function for this step, bound to its KV cache and masks."""
        # How far back each key lies from the start of a slot, and from each token.
        in_prompt = self._prompt_lengths[:, None, None] - torch.arange(max(self._lengths), device=self._device)
        in_slot = layout.columns[:, None] - torch.arange(read, device=self._device)

        def masks(window: int | None, sharing: int) -> Masks:
            def mask(visible: Tensor) -> Tensor:
                by_query = visible if visible.shape[1] == 1 else visible.repeat_interleave(sharing, 1)
                return bias(by_query[:, None], self._caches[0].keys.dtype)

            prompt, own = in_prompt > 0, in_slot >= 0
            if window is not None:
                prompt = prompt & (in_prompt + layout.columns[layout.by_prompt.tokens][..., None] < window)
                own &= in_slot < window
            earlier = None if layout.earlier_by_slot is None else mask(own[layout.earlier_by_slot.tokens])
            return Masks(mask(prompt), mask(own[:slots, None]), earlier)

        by_kind = {kind: masks(*kind) for kind in set(self._layer_kinds)}
        for cache, kind in zip(self._caches, self._layer_kinds, strict=True):
            yield partial(attend_in_step, cache, layout, by_kind[kind])


@contextmanager
def decoder(policy: TreePolicy, prefill_tokens: int) -> Iterator[Callable[..., ModelRunner]]:
    """Sets up the model for decoding, and yields a function that prefills prompts and returns their `ModelRunner`.

    The weights must not change within the block.
    """
    large, routers = False, Routers.of(policy.model)

    def decode(
        prompts: Sequence[TokenIds], members: Sequence[int], max_steps: int, images: Sequence[Images | None] = ()
    ) -> ModelRunner:
        nonlocal large
        cache_bytes = (sum(members) * max_steps + sum(map(len, prompts))) * policy.cache_bytes_per_token
        if not large and (large := cache_bytes > _LARGE_CACHE and policy.model.device.type == "cpu"):
            release_freed_memory()
        if policy.no_images_reason and any(images):
            raise GroupwiseError(
                f"On the prefix tree this model takes no pictures, because {policy.no_images_reason}. For the "
                "fallback, the training data needs a row with one: in a stream, the first."
            )
        rows = [Row.of(*each) for each in zip_longest(prompts, images)]
        prefills = policy.split(rows, prefill_tokens)
        return ModelRunner(policy.backbone, policy.head, rows, members, max_steps, prefills, routers)

    policy.model.eval()
    with policy.backbone.decoding():
        yield decode
