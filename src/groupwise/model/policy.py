"""The policy: computes a model's log-probs for rows of tokens, and splits rows into micro-batches.

`TreePolicy` packs the rows into a prefix tree, so that a shared prefix is computed once. `PlainPolicy` is the fallback,
which runs the model's own forward pass on padded rows.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from groupwise.model.backbone import Backbone, Speedup, autocast, text_layers, vision_layers
from groupwise.model.fsdp import as_root_forward
from groupwise.model.head.lm_head import Head, sparse_embedding_grad
from groupwise.model.head.logits import DenseLogits, HeadLogits, Logits
from groupwise.model.kernels.cpu.head import WITHOUT_A_SOFT_CAP
from groupwise.model.kernels.fused_head import COMPILED
from groupwise.model.moe import Replay, Routers
from groupwise.model.overrides import overridden
from groupwise.model.prefix_tree import PrefixTree, TokenIds
from groupwise.model.vision import model_inputs
from groupwise.runtime.device import send
from groupwise.types import Images, shared_length

_ID_BITS = 31

Result = TypeVar("Result")


class Row(NamedTuple):
    """One row to compute log-probs for: a prompt, its completion and any images."""

    prompt: TokenIds  # each image placeholder is replaced by the key of `images`
    completion: TokenIds
    chosen: tuple[int, ...] = ()  # positions to score, counted from the prompt's start; by default the completion
    images: Images | None = None
    routes: tuple[bytes, ...] = ()  # the experts to replay before each scored token, or nothing where they are unknown
    starts: tuple[int, ...] = ()  # positions at which another sequence begins, which sees nothing before it

    @classmethod
    def of(
        cls, prompt: TokenIds, images: Images | None, completion: TokenIds = (), chosen: tuple[int, ...] = ()
    ) -> "Row":
        """Builds a row from a prompt's real token ids, replacing each image placeholder with the images' key."""
        return cls(images.keyed(prompt) if images else prompt, completion, chosen, images)

    @property
    def scored(self) -> Sequence[int]:
        """Returns the positions of the tokens that get a log-prob, counted from the prompt's start."""
        return self.chosen or range(len(self.prompt), len(self.prompt) + len(self.completion))

    @property
    def targets(self) -> list[int]:
        """Returns the token ids at the `scored` positions."""
        token_ids = self.prompt + self.completion
        return [token_ids[place] for place in self.scored]

    @property
    def branches(self) -> list["Row"]:
        """Returns a row for each of its sequences that has a scored token. The model is run on these."""
        if not self.starts:
            return [self]
        token_ids, scored, branches = self.prompt + self.completion, self.scored, []
        has_filler = len(token_ids) > scored[-1] + 1  # which makes its last token an input too
        for start, stop in pairwise((0, *self.starts, len(token_ids) - has_filler)):
            own = slice(bisect_left(scored, start), bisect_left(scored, stop))
            if chosen := tuple(place - start for place in scored[own]):
                tokens = (*token_ids[start:stop], 0) if has_filler else token_ids[start : start + chosen[-1] + 1]
                branches.append(Row(tokens[: chosen[0]], tokens[chosen[0] :], chosen, routes=self.routes[own]))
        return branches

    @property
    def inputs(self) -> TokenIds:
        """Returns the tokens for the forward pass: all but the completion's last, which predicts nothing."""
        return self.prompt + self.completion[:-1]

    @property
    def keys(self) -> TokenIds:
        """Returns `inputs` with a checksum of any route above each id. Rows share a prefix if these are equal."""
        if not self.routes:
            return self.inputs
        keys = list(self.inputs)
        for place, route in zip(self.scored, self.routes, strict=True):
            keys[place - 1] += crc32(route) << _ID_BITS
        return tuple(keys)

    @property
    def real_inputs(self) -> list[int]:
        """Returns `inputs` with the real image placeholder ids in place of the images' key."""
        made = self.images.inputs["input_ids"][0].tolist() if self.images else []
        return [made[place] if token < 0 else token for place, token in enumerate(self.inputs)]


@dataclass
class Policy(ABC):
    """A model and a way to compute its log-probs.

    The model stays in eval mode throughout: with dropout, an unchanged policy would not have an importance ratio of 1.
    """

    model: PreTrainedModel
    bf16: bool = field(default=False, kw_only=True)
    # Whether to checkpoint the vision encoder. With many patches a token, its activations would dwarf the token budget.
    checkpoints_pictures: bool = field(default=True, kw_only=True)
    replays_routing: bool = field(default=False, kw_only=True)  # whether the update gives its rows `routes`

    @property
    def routers(self) -> Routers | None:
        """The routers of a mixture of experts, if a router loss or replay needs their choices recorded."""
        routers = Routers.of(self.model)
        return routers if routers and (routers.has_loss or self.replays_routing) else None

    @property
    def is_on_cpu_kernels(self) -> bool:
        return False

    def logprobs(
        self,
        rows: Sequence[Row],
        temperature: float,
        *,
        checkpointing: float = 0,
        supports: Sequence[bytes] = (),
        divergences: Callable[[Logits], Tensor] | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns the scored tokens' log-probs and entropies, each (rows, most scored in a row) and padded with 0.

        `checkpointing` is the fraction of the layers that get activation checkpointing. The first layers are chosen,
        since the later ones' activations are freed before these are recomputed. `supports` has the set to normalise
        over for each scored token, row after row. `divergences` adds a third result.
        """

        def read(logits: Logits) -> tuple[Tensor, ...]:
            values = logits.logprobs(targets_of(rows), supports)
            return values if divergences is None else (*values, divergences(logits))

        flat, lengths = self._run(rows, temperature, checkpointing, read), torch.tensor([len(r.scored) for r in rows])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        # By index, since the backward pass of a masked scatter waits for the device.
        places = send(mask.flatten().nonzero()[:, 0], self.model.device)
        tables = tuple(values.new_zeros(mask.numel()).scatter(0, places, values).view(mask.shape) for values in flat)
        for table in tables if torch.is_grad_enabled() else ():
            if not table.requires_grad:  # text rows, and only a vision encoder is trained
                table.requires_grad_()
        return tables

    @torch.no_grad()
    def logits(self, rows: Sequence[Row], temperature: float) -> Logits:
        """Returns the scored tokens' logits, without a gradient."""

        def kept(logits: Logits) -> Logits:
            if isinstance(logits, HeadLogits) and hasattr(self.model, "reshard"):  # which frees the head after the pass
                bias = None if logits.bias is None else logits.bias.clone()
                return replace(logits, weight=logits.weight.clone(), bias=bias)
            return logits

        return self._run(rows, temperature, 0, kept)

    def _run(
        self, rows: Sequence[Row], temperature: float, checkpointing: float, read: Callable[[Logits], Result]
    ) -> Result:
        self.model.eval()
        rows = branches_of(rows)
        checkpointed = self.layers[: round(checkpointing * len(self.layers))]
        if self.checkpoints_pictures and any(row.images for row in rows):
            checkpointed += vision_layers(self.model)
        replay, checkpointed = self._replay(rows), checkpointed if torch.is_grad_enabled() else []
        with ExitStack() as stack:
            stack.enter_context(overridden({layer: self._checkpointed(layer, replay) for layer in checkpointed}))
            if replay:
                for layer in {*self.layers} - {*checkpointed}:
                    stack.enter_context(replay.within(layer))
            return self._forward(rows, temperature, read)

    @abstractmethod
    def split(self, rows: Sequence[Row], token_budget: int) -> list[list[int]]:
        """Returns the row indices of micro-batches that each compute at most `token_budget` tokens, or hold one row."""

    @abstractmethod
    def computed_tokens(self, rows: Sequence[Row]) -> int:
        """Returns how many tokens a forward pass over these rows computes, padding included."""

    @abstractmethod
    def copies(self, rows: Sequence[Row]) -> Tensor:
        """Returns, for each computed token, how many rows it stands for: 0 for padding, more than 1 if shared."""

    @abstractmethod
    def scoring_nodes(self, rows: Sequence[Row]) -> Tensor:
        """Returns the index of the computed token that predicts each scored token, row after row."""

    @abstractmethod
    def _forward(self, rows: Sequence[Row], temperature: float, read: Callable[[Logits], Result]) -> Result:
        """Runs the model, and returns what `read` makes of its logits."""

    def _recomputing(self, layer: nn.Module) -> AbstractContextManager[None]:
        """Returns the context that a checkpointed layer runs in, both at first and when it is recomputed."""
        return nullcontext()

    @property
    def layers(self) -> list[GradientCheckpointingLayer]:
        return text_layers(self.model)

    def _replay(self, rows: Sequence[Row]) -> Replay | None:
        if not any(route for row in rows for route in row.routes) or (routers := Routers.of(self.model)) is None:
            return None
        routes = (route for row in rows for route in row.routes or [b""] * len(row.scored))
        known = {node: route for node, route in zip(self.scoring_nodes(rows).tolist(), routes, strict=True) if route}
        tokens, experts = torch.tensor([*known]), routers.unpacked([*known.values()], self.model)
        return Replay(routers, send(tokens, self.model.device), send(experts, self.model.device))

    def _checkpointed(self, layer: nn.Module, replay: Replay | None) -> Callable[..., Any]:
        """Returns the layer's forward pass with activation checkpointing.

        transformers' own switch works only in train mode, which would also turn dropout on.
        """
        forward = layer.forward

        def recomputable(*args: Any, **kwargs: Any) -> Any:
            # This runs again in the backward pass, after `logprobs` has returned.
            with self._recomputing(layer), replay.within(layer) if replay else nullcontext():
                return forward(*args, **kwargs)

        return lambda *args, **kwargs: checkpoint(recomputable, *args, use_reentrant=False, **kwargs)


@dataclass
class TreePolicy(Policy):
    """A policy that computes each distinct prefix once, be it a system prompt, a prompt or a completion's start."""

    head: Head
    cache_bytes_per_token: int = 0  # of the KV cache, measured by the start-up check
    speedups: tuple[Speedup, ...] = ()
    no_images_reason: str | None = None  # why the prefix tree cannot take images with this model

    @property
    def is_on_cpu_kernels(self) -> bool:
        return Speedup.CPU_KERNELS in self.speedups

    @property
    def backbone(self) -> Backbone:
        return Backbone(self.model, self.bf16, self.speedups)

    def split(self, rows: Sequence[Row], token_budget: int) -> list[list[int]]:
        parts: list[list[int]] = []
        used, last = 0, rows[0].branches[0].keys if rows else ()
        for _, members in groupby(sorted(range(len(rows)), key=rows.__getitem__), lambda index: rows[index].prompt):
            group = list(members)
            inputs = [rows[index].branches[0].keys for index in group]
            # A row's later branches are counted as if no other row shared them.
            alone = [self.computed_tokens([rows[index]]) for index in group]
            costs = [size - shared_length(*pair) for size, pair in zip(alone, pairwise([last, *inputs]), strict=True)]
            # A group that would fit on its own is not cut in two, since each half would compute the prompt.
            starts_afresh = used + sum(costs) > token_budget >= alone[0] + sum(costs[1:])
            for index, row, size, cost in zip(group, inputs, alone, costs, strict=True):
                if not parts or starts_afresh or used + cost > token_budget:
                    parts.append([])
                    used, cost, starts_afresh = 0, size, False
                parts[-1].append(index)
                used, last = used + cost, row
        return parts

    def computed_tokens(self, rows: Sequence[Row]) -> int:
        ordered = [(), *sorted(row.keys for row in branches_of(rows))]
        return sum(len(row) - shared_length(before, row) for before, row in pairwise(ordered))

    def copies(self, rows: Sequence[Row]) -> Tensor:
        return torch.cat(_tree_of(branches_of(rows)).paths).bincount()

    def scoring_nodes(self, rows: Sequence[Row]) -> Tensor:
        rows = branches_of(rows)
        return _tree_of(rows).scoring_nodes([row.scored for row in rows])

    def _forward(self, rows: Sequence[Row], temperature: float, read: Callable[[Logits], Result]) -> Result:
        return as_root_forward(self.model, lambda: read(self._logits(rows, temperature)))

    def _logits(self, rows: Sequence[Row], temperature: float) -> HeadLogits:
        tree = _tree_of(rows)
        backbone = self.backbone
        with backbone.scoring(self.model.base_model), sparse_embedding_grad(self.model.get_input_embeddings()):
            hidden = backbone.on_tree(tree, [row.images for row in rows])
        nodes, layer = tree.scoring_nodes([row.scored for row in rows]), self.head.layer
        fused = COMPILED if Speedup.COMPILE in self.speedups and not hidden.is_cpu else None
        if self.is_on_cpu_kernels and self.head.softcap is None:
            fused = WITHOUT_A_SOFT_CAP
        return HeadLogits(self.head, layer.weight, layer.bias, hidden, nodes, temperature, backbone.product, fused)

    def _recomputing(self, layer: nn.Module) -> AbstractContextManager[None]:
        return self.backbone.scoring(layer, compiling=False)


def branches_of(rows: Sequence[Row]) -> list[Row]:
    return [branch for row in rows for branch in row.branches]


def targets_of(rows: Sequence[Row]) -> Tensor:
    return torch.tensor([token for row in rows for token in row.targets])


def _tree_of(rows: Sequence[Row]) -> PrefixTree:
    tree = PrefixTree.of([row.keys for row in rows])
    return replace(tree, token_ids=torch.where(tree.token_ids < 0, tree.token_ids, tree.token_ids % (1 << _ID_BITS)))


@dataclass
class PlainPolicy(Policy):
    """The fallback policy, which runs the model's own forward pass on padded rows.

    Padding goes on the right, where no causal model can see it.
    """

    reason: str = ""  # why the model cannot use the prefix tree

    def split(self, rows: Sequence[Row], token_budget: int) -> list[list[int]]:
        lengths = [[len(branch.inputs) for branch in row.branches] for row in rows]
        parts: list[list[int]] = []
        count = 0  # of the last part's sequences
        for index in sorted(range(len(rows)), key=lambda index: max(lengths[index])):
            # Each model batches images in a way of its own, so a row that has any goes alone.
            if (
                not parts
                or (count + len(lengths[index])) * max(lengths[index]) > token_budget
                or rows[index].images
                or rows[parts[-1][0]].images
            ):
                parts.append([])
                count = 0
            parts[-1].append(index)
            count += len(lengths[index])
        return parts

    def computed_tokens(self, rows: Sequence[Row]) -> int:
        rows = branches_of(rows)
        return len(rows) * max(len(row.inputs) for row in rows)

    def copies(self, rows: Sequence[Row]) -> Tensor:
        rows = branches_of(rows)
        return pad_sequence([torch.ones(len(row.inputs), dtype=torch.long) for row in rows], batch_first=True).flatten()

    def scoring_nodes(self, rows: Sequence[Row]) -> Tensor:
        rows = branches_of(rows)
        width = max(len(row.inputs) for row in rows)
        return torch.tensor([number * width + place - 1 for number, row in enumerate(rows) for place in row.scored])

    def _forward(self, rows: Sequence[Row], temperature: float, read: Callable[[Logits], Result]) -> Result:
        device = self.model.device
        if any(row.images for row in rows):
            (row,) = rows
            assert row.images is not None
            inputs = model_inputs(self.model, row.images, row.real_inputs)
        else:
            token_ids = send(pad_sequence([torch.tensor(row.inputs) for row in rows], batch_first=True), device)
            inputs = {"input_ids": token_ids, "attention_mask": send(self.copies(rows).view(token_ids.shape), device)}
        with autocast(self.model, self.bf16):
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)[send(self.scoring_nodes(rows), device)]
        return read(DenseLogits(logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature))
