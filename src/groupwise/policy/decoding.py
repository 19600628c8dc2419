"""Token-by-token forward passes for the sampler. A prompt's keys and values are kept once for its whole group."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from groupwise.policy.attention import Layer, TreeAttention, bias, partial_attention, run_backbone
from groupwise.policy.head import Head
from groupwise.policy.tree import PrefixTree, TokenIds


@dataclass(slots=True)
class _LayerCache:
    prompt_keys: Tensor  # (prompts, key heads, longest prompt, dim)
    prompt_values: Tensor
    keys: Tensor  # (slots, key heads, new tokens, dim)
    values: Tensor


class TreeDecoding:
    """Branches that grow from prompts in step. It starts with one branch a prompt; `logits` has a row a branch."""

    def __init__(
        self, model: PreTrainedModel, head: Head, prompts: Sequence[TokenIds], max_branches: int, max_steps: int
    ) -> None:
        self._model, self._head = model, head
        self._caches: list[_LayerCache] = []
        self._prompt_lengths = torch.tensor([len(prompt) for prompt in prompts])
        self._branch_prompts = list(range(len(prompts)))
        self._branch_slots = list(range(len(prompts)))
        self._steps = 0

        tree = PrefixTree.of(prompts)
        attend, paths = TreeAttention(tree, model.device), pad_sequence(tree.paths, batch_first=True).to(model.device)

        def attend_and_keep(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            shared = [x[:, paths].transpose(0, 1).contiguous() for x in (key, value)]
            own = [x.new_empty(max_branches, len(x), max_steps, x.shape[-1]) for x in (key, value)]
            self._caches.append(_LayerCache(*shared, *own))
            return attend(query, key, value, layer)

        hidden = run_backbone(model, tree.token_ids, tree.positions, attend_and_keep)
        self.logits = head.logits(hidden[[int(path[-1]) for path in tree.paths]])

    @property
    def bytes_per_token(self) -> int:
        return sum(x[0, :, 0].nbytes for cache in self._caches for x in (cache.prompt_keys, cache.prompt_values))

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        """New branch i is old branch `parents[i]` followed by `tokens[i]`. Branches without a child are dropped."""
        self._branch_prompts = [self._branch_prompts[parent] for parent in parents]
        self._branch_slots = self._move([self._branch_slots[parent] for parent in parents])
        by_slot = sorted(range(len(parents)), key=self._branch_slots.__getitem__)
        prompts = [self._branch_prompts[branch] for branch in by_slot]
        step = _Step(self._caches, prompts, self._prompt_lengths, self._steps, self._model.device)
        token_ids = torch.tensor([tokens[branch] for branch in by_slot])
        hidden = run_backbone(self._model, token_ids, self._prompt_lengths[prompts] + self._steps, step)
        self._steps += 1
        self.logits = self._head.logits(hidden[self._branch_slots])

    def _move(self, sources: list[int]) -> list[int]:
        """Give the branches the first slots, copying only those that fork or lie past the end."""
        heirs = {source: branch for branch, source in enumerate(sources) if source < len(sources)}
        holes = [slot for slot in range(len(sources)) if slot not in heirs]
        movers = [branch for branch, source in enumerate(sources) if heirs.get(source) != branch]
        if movers and self._steps:
            origin, target = torch.tensor([[sources[branch] for branch in movers], holes], device=self._model.device)
            for cache in self._caches:
                for own in (cache.keys, cache.values):
                    own[target, :, : self._steps] = own[origin, :, : self._steps]
        moved = dict(zip(movers, holes, strict=True))
        return [moved.get(branch, source) for branch, source in enumerate(sources)]


class _Step:
    """The attention of one new token a slot: to its prompt, with the whole group in one product, and to itself."""

    def __init__(
        self, caches: list[_LayerCache], prompts: list[int], prompt_lengths: Tensor, steps: int, device: torch.device
    ) -> None:
        self._caches, self._prompt_lengths, self._steps = iter(caches), prompt_lengths, steps
        seen: Counter[int] = Counter()
        members = []
        for prompt in prompts:
            members.append(seen[prompt])
            seen[prompt] += 1
        self._prompts, self._members = torch.tensor([prompts, members], device=device)
        self._widest = max(seen.values())
        self._biases: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        cache, slots, stop = next(self._caches), query.shape[1], self._steps + 1
        cache.keys[:slots, :, self._steps] = key.transpose(0, 1)
        cache.values[:slots, :, self._steps] = value.transpose(0, 1)
        query = query.transpose(0, 1).unflatten(1, (len(key), -1))  # (slots, key heads, queries a key head, dim)

        recent = slice(0 if layer.window is None else max(0, stop - layer.window), stop)
        own, own_mass = _partial_attention(
            query, cache.keys[:slots, :, recent], cache.values[:slots, :, recent], None, layer
        )
        shared, shared_mass = self._attend_to_prompts(query, cache, layer)

        output = torch.lerp(shared, own, torch.sigmoid(own_mass - shared_mass)).flatten(1, 2)
        if layer.sinks is not None:
            output *= torch.sigmoid(torch.logaddexp(own_mass, shared_mass).flatten(1, 2) - layer.sinks[:, None])
        return output

    def _attend_to_prompts(self, query: Tensor, cache: _LayerCache, layer: Layer) -> tuple[Tensor, Tensor]:
        prompts, key_heads, longest, _ = cache.prompt_keys.shape
        if layer.window not in self._biases:
            positions, lengths = torch.arange(longest), self._prompt_lengths[:, None]
            visible = positions < lengths
            if layer.window is not None:
                visible &= lengths + self._steps - positions < layer.window
            self._biases[layer.window] = bias(visible[:, None, None], query)
        grid = query.new_zeros(prompts, key_heads, self._widest, *query.shape[2:])
        grid[self._prompts, :, self._members] = query
        parts = _partial_attention(
            grid.flatten(2, 3), cache.prompt_keys, cache.prompt_values, self._biases[layer.window], layer
        )
        output, mass = (part.unflatten(2, (self._widest, -1))[self._prompts, :, self._members] for part in parts)
        return output, mass


def _partial_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, layer: Layer
) -> tuple[Tensor, Tensor]:
    if not query.is_cpu or layer.softcap is not None or key.shape[-1] != value.shape[-1]:
        return partial_attention(query, key, value, mask, layer)
    # The kernel behind scaled_dot_product_attention, which does not pass the normaliser on.
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    output, normaliser = kernel(query, key, value, attn_mask=mask, scale=layer.scale)
    return output, normaliser[..., None]
