"""The prefix tree: token sequences packed into one row in which every distinct prefix appears once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from groupwise.types import shared_length

TokenIds = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Block:
    """A run of consecutive nodes that attend in one call, and every node that any of them can see."""

    queries: slice
    keys: Tensor


@dataclass(frozen=True, slots=True)
class PrefixTree:
    """A trie of token sequences, packed into one row with a node for each token.

    Nodes are in depth-first order, so node k is on the path of node q exactly when k <= q < ends[k].
    """

    token_ids: Tensor  # (nodes,)
    positions: Tensor  # (nodes,): depth along the node's own path
    ends: Tensor  # (nodes,): one past the node's last descendant
    paths: list[Tensor]  # for each sequence, in the order given: its nodes

    @classmethod
    def of(cls, sequences: Sequence[TokenIds]) -> "PrefixTree":
        token_ids: list[int] = []
        paths = [torch.empty(0, dtype=torch.long)] * len(sequences)
        previous: TokenIds = ()
        path = paths[0]
        # In sorted order, a sequence shares no more with any earlier one than with the one just before it.
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        for index in order:
            shared = shared_length(previous, sequences[index])
            previous, first_new = sequences[index], len(token_ids)
            token_ids += previous[shared:]
            paths[index] = path = torch.cat([path[:shared], torch.arange(first_new, len(token_ids))])
        positions, ends = torch.empty(2, len(token_ids), dtype=torch.long)
        for index in order:
            path = paths[index]
            positions[path], ends[path] = torch.arange(len(path)), path[-1] + 1
        return cls(torch.tensor(token_ids), positions, ends, paths)

    def __len__(self) -> int:
        return len(self.token_ids)

    def scoring_nodes(self, places: Sequence[Sequence[int]]) -> Tensor:
        """Returns the nodes whose outputs predict the tokens at each sequence's `places`, sequence after sequence."""
        return torch.cat([path[torch.tensor(own) - 1] for own, path in zip(places, self.paths, strict=True)])

    def blocks(self, size: int) -> list[Block]:
        """Splits the nodes into attention blocks of about `size` queries.

        A block sees only its own nodes and the ancestors of its first one.
        """
        blocks, start = [], 0
        while start < len(self):
            # Deep blocks are longer, so that the keys copied for a path stay a fixed multiple of its length.
            stop = min(start + max(size, int(self.positions[start]) // 4), len(self))
            if stop < len(self):
                # Ending before the shallowest node in reach leaves the next block the fewest ancestors.
                earliest = start + (stop - start + 1) // 2
                depths = self.positions[earliest : stop + 1]
                stop = earliest + int(depths.argmin()) if depths.min() < depths[0] else stop
            ancestors = (self.ends[:start] > start).nonzero()[:, 0]
            blocks.append(Block(slice(start, stop), torch.cat([ancestors, torch.arange(start, stop)])))
            start = stop
        return blocks

    def visible(self, block: Block, window: int | None) -> Tensor:
        """Returns the block's boolean attention mask, (queries, keys).

        A sliding window counts positions, not offsets in the packed row.
        """
        queries, keys = torch.arange(block.queries.start, block.queries.stop)[:, None], block.keys
        visible = (keys <= queries) & (queries < self.ends[keys])
        if window is not None:
            visible &= self.positions[queries] - self.positions[keys] < window
        return visible
