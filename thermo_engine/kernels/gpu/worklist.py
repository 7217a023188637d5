"""Cuts a step's attention into tiles, on the host, once for all layers.

Keys are split into chunks at fixed positions, so that what is summed for a row does not depend on its batch. A tile is
some neighbouring rows against one chunk that they all read: a decoding trace with its drafts, part of a prefill, or
the traces that share a prefix. Each row leaves one partial result for each of its chunks.
"""

import numpy as np

from thermo_engine.kernels.step import Indices, ranges

CHUNK = 512
NARROW, WIDE = 16, 64  # Query heads in a tile, over all its rows.
TILE_FIELDS = 3  # The first row, the number of rows, and the chunk.


def list_tiles(
    positions: Indices, slots: Indices, tables: Indices, group: int, page_size: int
) -> tuple[Indices, Indices]:
    """The narrow and the wide tiles, each int32 [tiles, TILE_FIELDS]. `group` is the query heads of a KV head."""
    last_chunk, whole_chunks = positions // CHUNK, (positions + 1) // CHUNK
    chunks = np.arange(last_chunk.max(initial=0) + 1)[:, None]
    reads = chunks <= last_chunk  # [chunks, rows]

    # Whether each row reads a chunk together with the row before it. Rows of one slot always do. A page stands for all
    # the tokens before it too, so rows of two slots do if the chunk is whole and its last page is the same.
    joins = np.zeros((len(chunks), len(slots) + 1), bool)
    joins[:, 1:-1] = reads[:, :-1] & (slots[1:] == slots[:-1])
    whole, stride = whole_chunks.max(initial=0), CHUNK // page_size
    last_pages = tables[slots, stride - 1 : whole * stride : stride].T
    both_whole = chunks[:whole] < np.minimum(whole_chunks[1:], whole_chunks[:-1])
    joins[:whole, 1:-1] |= both_whole & (last_pages[:, 1:] == last_pages[:, :-1])

    # The runs of joined rows, as indices into `reads`. One that is too long for a tile is cut into several.
    first = np.flatnonzero(reads & ~joins[:, :-1])
    rows = np.flatnonzero(reads & ~joins[:, 1:]) + 1 - first
    if rows.max(initial=0) > (max_rows := WIDE // group):
        pieces = -(-rows // max_rows)
        before = ranges(np.zeros_like(pieces), pieces) * max_rows
        first, rows = first.repeat(pieces) + before, np.minimum(rows.repeat(pieces) - before, max_rows)

    tiles = np.empty((len(first), TILE_FIELDS), np.int32)
    tiles[:, 2] = chunk = first // max(len(slots), 1)
    tiles[:, 0], tiles[:, 1] = first - chunk * len(slots), rows
    wide = rows > NARROW // group
    return tiles.compress(~wide, axis=0), tiles.compress(wide, axis=0)
