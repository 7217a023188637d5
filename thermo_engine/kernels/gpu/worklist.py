"""Cuts a step's attention into tiles, on the host, once for all layers.

Keys are split into chunks at fixed positions, so that what is summed for a row does not depend on its batch. A tile is
some neighbouring rows against one chunk that they all read: one decoding trace, part of a prefill, or the traces that
share a prefix. Each row leaves one partial result for each of its chunks.
"""

from dataclasses import dataclass

import numpy as np

from thermo_engine.kernels.plan import Indices, Plan

CHUNK = 512
NARROW, WIDE = 16, 64  # Query heads in a tile, over all its rows.
TILE_FIELDS = 5  # First row, rows, start of the page table, first key, end of the keys.


@dataclass(frozen=True)
class Work:
    """For rows [begin, end). Tiles count rows from `begin`."""

    begin: int
    end: int
    narrow: Indices  # [tiles, TILE_FIELDS]
    wide: Indices
    first_part: Indices  # [end - begin + 1]: where each row's partial results start, and the last one's end.


def list_work(plan: Plan, group: int, page_size: int, most_parts: int) -> list[Work]:
    """Nearly always one entry. Prefill far into a long context takes several, each within `most_parts`."""
    first_part = np.concatenate([[0], np.cumsum(plan.positions // CHUNK + 1)])
    works: list[Work] = []
    begin = 0
    while not works or begin < len(plan.positions):
        end = int(np.searchsorted(first_part, first_part[begin] + most_parts, side="right")) - 1
        tiles = _tiles(plan.positions[begin:end], plan.sequences[begin:end], plan.tables, group, page_size)
        wide = tiles[:, 1] * group > NARROW
        parts = (first_part[begin : end + 1] - first_part[begin]).astype(np.int32)
        works.append(Work(begin, end, tiles[~wide], tiles[wide], parts))
        begin = end
    return works


def _tiles(positions: Indices, sequences: Indices, tables: Indices, group: int, page_size: int) -> Indices:
    ends = CHUNK * np.arange(1, positions.max(initial=0) // CHUNK + 2)[:, None]
    chunk, row = np.nonzero(ends - CHUNK <= positions)
    # A page stands for all the tokens before it too, so two rows read the same whole chunk if its last page is one.
    last_pages = tables[sequences[row], np.minimum(ends[chunk, 0] // page_size, tables.shape[1]) - 1]
    source = np.where(ends[chunk, 0] <= positions[row] + 1, last_pages, ~sequences[row])
    goes_on = np.zeros(len(row), bool)
    goes_on[1:] = (chunk[1:] == chunk[:-1]) & (row[1:] == row[:-1] + 1) & (source[1:] == source[:-1])

    index = np.arange(len(row))
    place_in_run = index - np.maximum.accumulate(np.where(goes_on, 0, index))
    first = np.flatnonzero(place_in_run % (WIDE // group) == 0)
    rows = np.diff(first, append=len(row))
    begin = chunk[first] * CHUNK
    end = np.minimum(begin + CHUNK, positions[row[first] + rows - 1] + 1)
    return np.stack([row[first], rows, sequences[row[first]] * tables.shape[1], begin, end], axis=1).astype(np.int32)
