"""Groups a step's tokens for attention into tiles: tokens that read the same pages, and so take one matmul.

A token's attention has two parts. The whole pages of its prompt are read once for all the tokens that share them, and
its own pages apart.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

PADDING = -1

_SMALL_TILE = 32  # tokens


class Tiles(NamedTuple):
    """Tiles of one size. They are arrays on the host, and tensors on the device."""

    tokens: Any  # (tiles, tokens in one), padded at the end
    starts: Any  # (tiles,): a tile reads these entries of the page table of its first token
    stops: Any
    width: int  # the most pages that one reads


class TileShape(NamedTuple):
    """How an attention function wants its tiles."""

    tokens: int  # the most in a tile
    pages: int | None = None  # the most that one `Tiles` may gather, with padding
    whole: bool = False  # whether a tile always has room for `tokens`, since a kernel is compiled for each size
    fixed: bool = False  # whether their sizes depend on the number of tokens alone, as a CUDA graph needs


def shared_tiles(last_pages: np.ndarray, pages: np.ndarray, shape: TileShape) -> list[Tiles]:
    """Returns tiles for each token's first `pages`. Tokens for which the last of these is the same share them all."""
    order = np.argsort(last_pages, kind="stable")
    groups = np.unique(last_pages, return_counts=True)[1]
    return list(_sets(order, groups, np.zeros_like(pages), pages, shape, fixed_count=len(order)))


def own_tiles(counts: np.ndarray, starts: np.ndarray, stops: np.ndarray, shape: TileShape) -> list[Tiles]:
    """Returns tiles for each token's pages from `starts` to `stops`. `counts` are the tokens of each sequence."""
    is_alone, tokens = np.repeat(counts == 1, counts), np.arange(counts.sum())
    decoding = _sets(tokens[is_alone], counts[counts == 1], starts, stops, shape._replace(tokens=1), len(tokens))
    return [*decoding, *_sets(tokens[~is_alone], counts[counts > 1], starts, stops, shape, 0)]


def cells_of(sets: list[Tiles]) -> np.ndarray:
    """Returns each token's place among the sets' cells, flattened and joined."""
    if not sets:
        return np.zeros(0, np.int64)
    cells = np.concatenate([each.tokens.ravel() for each in sets])
    places = np.flatnonzero(cells != PADDING)
    return places[cells[places].argsort()]


def _sets(
    tokens: np.ndarray, groups: np.ndarray, starts: np.ndarray, stops: np.ndarray, shape: TileShape, fixed_count: int
) -> Iterator[Tiles]:
    """Cuts `tokens`, which come in runs of the sizes `groups`, into tiles. Those of like sizes make a set."""
    if not len(tokens):
        return
    places = np.arange(len(tokens)) - np.repeat(groups.cumsum() - groups, groups)
    columns = places % shape.tokens
    numbers = np.cumsum(columns == 0) - 1
    # Sizes of 1 are special cases to the compiler, and would be compiled again.
    count = fixed_count if shape.fixed else max(numbers[-1] + 1, 2 * (shape.pages is None))
    grid = np.full((count, shape.tokens if shape.whole else min(max(columns.max() + 1, 2), shape.tokens)), PADDING)
    grid[numbers, columns] = tokens
    first, last = np.zeros((2, count), np.int64)
    first[numbers] = starts[tokens]
    np.maximum.at(last, numbers, stops[tokens])
    widths, sizes = np.maximum(last - first, 2), (grid != PADDING).sum(1)
    if shape.pages is None:
        yield Tiles(grid, first, last, int(widths.max()))
        return
    order = np.lexsort((-widths, -np.frexp(sizes)[1]))
    while len(order):
        alike = np.count_nonzero(np.frexp(sizes[order])[1] == np.frexp(sizes[order[0]])[1])
        if sizes[order[0]] > _SMALL_TILE:  # then padding would cost more than another call
            alike = np.count_nonzero(widths[order[:alike]] > 0.9 * widths[order[0]])
        chosen, order = np.split(order, [min(max(shape.pages // widths[order[0]], 1), alike)])
        yield Tiles(grid[chosen, : sizes[chosen].max()], first[chosen], last[chosen], int(widths[chosen[0]]))
