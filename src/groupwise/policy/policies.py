"""Two ways to score completions with a model: on the prefix tree, and on plain padded rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from groupwise.policy.backbone import Backbone, Speedup, autocast, decoder_layers
from groupwise.policy.decoding import TreeDecoding
from groupwise.policy.device import release_freed_memory
from groupwise.policy.head import Head
from groupwise.policy.in_place import only_used_rows
from groupwise.policy.overrides import overridden
from groupwise.policy.tree import PrefixTree, TokenIds
from groupwise.types import shared_length

# Its tensors do not fit the holes that an update leaves in the heap, so the two would add up.
_LARGE_CACHE = 512 << 20


class Row(NamedTuple):
    prompt: TokenIds
    completion: TokenIds
    chosen: tuple[int, ...] = ()  # the places to score, counted from the prompt's start, if not just the completion

    @property
    def scored(self) -> Sequence[int]:
        return self.chosen or range(len(self.prompt), len(self.prompt) + len(self.completion))

    @property
    def targets(self) -> list[int]:
        token_ids = self.prompt + self.completion
        return [token_ids[place] for place in self.scored]

    @property
    def inputs(self) -> TokenIds:
        """The last token predicts nothing, so it needs no forward pass."""
        return self.prompt + self.completion[:-1]


@dataclass
class Policy(ABC):
    """The model stays in eval mode throughout: with dropout, an unchanged policy would not have a ratio of 1."""

    model: PreTrainedModel
    bf16: bool = field(default=False, kw_only=True)

    def score(self, rows: Sequence[Row], temperature: float, *, checkpointing: bool = False) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies of the scored tokens, each (rows, most scored in a row) with 0 past the end."""
        self.model.eval()
        checkpointed = self.layers if checkpointing and torch.is_grad_enabled() else []
        with overridden({layer: self._checkpointed(layer) for layer in checkpointed}):
            flat = self._score(rows, temperature)
        lengths = torch.tensor([len(row.scored) for row in rows])
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).to(self.model.device)
        logps, entropies = (values.new_zeros(mask.shape).masked_scatter(mask, values) for values in flat)
        return logps, entropies

    @abstractmethod
    def split(self, rows: Sequence[Row], token_budget: int) -> list[list[int]]:
        """Row numbers of micro-batches that each compute at most `token_budget` tokens, or hold a single row."""

    @abstractmethod
    def computed_tokens(self, rows: Sequence[Row]) -> int:
        """In a micro-batch of these rows."""

    @abstractmethod
    def copies(self, rows: Sequence[Row]) -> Tensor:
        """For each of those tokens, the number of rows that it stands for."""

    @abstractmethod
    def _score(self, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        """As `score`, but one row's tokens after another's."""

    def _replaying(self, layer: nn.Module) -> AbstractContextManager[None]:
        return nullcontext()

    @property
    def layers(self) -> list[GradientCheckpointingLayer]:
        return decoder_layers(self.model)

    def _checkpointed(self, layer: nn.Module) -> Callable[..., Any]:
        """transformers' own switch works only in train mode, which would also turn dropout on."""
        forward = layer.forward

        def replayable(*args: Any, **kwargs: Any) -> Any:
            with self._replaying(layer):  # the replay happens in the backward pass, after `score` has returned
                return forward(*args, **kwargs)

        return lambda *args, **kwargs: checkpoint(replayable, *args, use_reentrant=False, **kwargs)


@dataclass
class TreePolicy(Policy):
    """Computes each distinct prefix once, whether rows share a system prompt, a prompt or a completion's start."""

    head: Head
    cache_bytes_per_token: int = 0
    speedups: tuple[Speedup, ...] = ()

    @property
    def backbone(self) -> Backbone:
        return Backbone(self.model, self.bf16, self.speedups)

    def split(self, rows: Sequence[Row], token_budget: int) -> list[list[int]]:
        parts: list[list[int]] = []
        used, last = 0, rows[0].inputs if rows else ()
        for _, members in groupby(sorted(range(len(rows)), key=rows.__getitem__), lambda index: rows[index].prompt):
            group = list(members)
            inputs = [rows[index].inputs for index in group]
            costs = [
                len(row) - shared_length(before, row) for before, row in zip([last, *inputs], inputs, strict=False)
            ]
            # A group that would fit on its own is not cut in two, since each half would compute the prompt.
            starts_afresh = used + sum(costs) > token_budget >= len(inputs[0]) + sum(costs[1:])
            for index, row, cost in zip(group, inputs, costs, strict=True):
                if not parts or starts_afresh or used + cost > token_budget:
                    parts.append([])
                    used, cost, starts_afresh = 0, len(row), False
                parts[-1].append(index)
                used, last = used + cost, row
        return parts

    def computed_tokens(self, rows: Sequence[Row]) -> int:
        ordered = [(), *sorted(row.inputs for row in rows)]
        return sum(len(row) - shared_length(before, row) for before, row in pairwise(ordered))

    def copies(self, rows: Sequence[Row]) -> Tensor:
        return torch.cat(PrefixTree.of([row.inputs for row in rows]).paths).bincount()

    @contextmanager
    def decoder(self, prefill_tokens: int) -> Iterator[Callable[..., TreeDecoding]]:
        """Starts decodings of the weights as they are now, which must not change within the block."""

        large = False

        def decode(prompts: Sequence[TokenIds], members: Sequence[int], max_steps: int) -> TreeDecoding:
            nonlocal large
            cache_bytes = (sum(members) * max_steps + sum(map(len, prompts))) * self.cache_bytes_per_token
            if not large and (large := cache_bytes > _LARGE_CACHE and self.model.device.type == "cpu"):
                release_freed_memory()
            prefills = self.split([Row(prompt, ()) for prompt in prompts], prefill_tokens)
            return TreeDecoding(self.backbone, self.head, prompts, members, max_steps, prefills)

        self.model.eval()
        with self.backbone.decoding():
            yield decode
        if large:
            release_freed_memory()

    def _score(self, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        tree = PrefixTree.of([row.inputs for row in rows])
        backbone = self.backbone
        with backbone.scoring(self.model.base_model), only_used_rows(self.model.get_input_embeddings()):
            hidden = backbone(tree.token_ids, tree.positions, backbone.tree_attention(tree))
        nodes = tree.scoring_nodes([row.scored for row in rows])
        targets = torch.tensor([token for row in rows for token in row.targets])
        return self.head.score(hidden, nodes, targets, temperature, backbone.product)

    def _replaying(self, layer: nn.Module) -> AbstractContextManager[None]:
        return self.backbone.scoring(layer, compiling=False)


@dataclass
class PlainPolicy(Policy):
    """The model's own forward pass. Padding goes on the right, where no causal model can see it."""

    reason: str = ""

    def split(self, rows: Sequence[Row], token_budget: int) -> list[list[int]]:
        lengths = [len(row.inputs) for row in rows]
        parts: list[list[int]] = []
        for index in sorted(range(len(rows)), key=lengths.__getitem__):
            if not parts or (len(parts[-1]) + 1) * lengths[index] > token_budget:
                parts.append([])
            parts[-1].append(index)
        return parts

    def computed_tokens(self, rows: Sequence[Row]) -> int:
        return len(rows) * max(len(row.inputs) for row in rows)

    def copies(self, rows: Sequence[Row]) -> Tensor:
        return pad_sequence([torch.ones(len(row.inputs), dtype=torch.long) for row in rows], batch_first=True).flatten()

    def _score(self, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        device = self.model.device
        token_ids = pad_sequence([torch.tensor(row.inputs) for row in rows], batch_first=True).to(device)
        attended = self.copies(rows).view(token_ids.shape)
        with autocast(self.model, self.bf16):
            output = self.model(input_ids=token_ids, attention_mask=attended.to(device), use_cache=False)
        places = [(number, place - 1) for number, row in enumerate(rows) for place in row.scored]
        logits = output.logits[tuple(torch.tensor(places, device=device).T)]
        logps = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)
        targets = torch.tensor([token for row in rows for token in row.targets], device=device)
        entropies = -(logps.exp() * logps.clamp(min=torch.finfo(logps.dtype).min)).sum(-1)
        return logps.gather(1, targets[:, None])[:, 0], entropies
