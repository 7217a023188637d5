"""Paged attention with a temperature for each row and head, after the FlashAttention-2 algorithm.

One kernel serves decode, a shared prefix and prefill: it walks a list of tiles from `worklist.py`, and a second kernel
merges each row's partial results by their log-sum-exp. The list's length is read on the device, so that a captured
launch serves any lengths.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from thermo_engine.kernels.gpu import FMA
from thermo_engine.kernels.gpu.worklist import CHUNK, NARROW, TILE_FIELDS, WIDE

LOG2_E = 1.4426950408889634
# For narrow and for wide tiles. A program beyond the list's end leaves at once but is not free, so there are only
# enough to fill a GPU several times, and each may take several tiles.
MOST_PROGRAMS = (8192, 1024)
# Enough for three blocks on a multiprocessor. With 128 four fit, and an H200 is about 3% faster, but the kernel spills.
DECODE_REGISTERS = 168


@dataclass(frozen=True)
class Tiles:
    """A `Work` on the device."""

    rows: slice
    most: tuple[int, int]  # Narrow and wide tiles. In a graph there are fewer.
    bounds: Tensor  # [3]: where in the step's lists the narrow tiles start, the wide ones start, and those end.
    first_part: Tensor


# A layer's τ and a span of rows start anywhere, and each new alignment would otherwise be compiled anew.
@triton.jit(do_not_specialize_on_alignment=["TAU", "POSITIONS"])
def attend_tiles(
    Q, CACHE, TAU, POSITIONS, LISTS, BOUNDS, FIRST_PART, PARTS, LSE, scale,
    WHICH: tl.constexpr, FIELDS: tl.constexpr, CHUNK: tl.constexpr, PAGE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    kv_head, m, d = tl.program_id(0), tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    in_head = (d < D)[None, :]
    first = tl.load(BOUNDS + WHICH) + tl.program_id(1) * FIELDS
    for at in range(first, tl.load(BOUNDS + WHICH + 1), tl.num_programs(1) * FIELDS):
        tile = LISTS + at
        row, live = tl.load(tile) + m // GROUP, m // GROUP < tl.load(tile + 1)
        table, begin, end = LISTS + tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
        head = kv_head * GROUP + m % GROUP
        query = row.to(tl.int64) * HEADS + head

        q = tl.load(Q + query[:, None] * D + d[None, :], mask=live[:, None] & in_head, other=0.0)
        row_scale = scale / tl.load(TAU + query, mask=live, other=1.0)  # τ meets the scores in float32.
        position = tl.load(POSITIONS + row, mask=live, other=0)
        peak = tl.full([BLOCK_M], -1e30, tl.float32)  # Finite, so that a line with no visible key gives 0 and not NaN.
        total = tl.zeros([BLOCK_M], tl.float32)
        output = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        for start in range(begin, end, BLOCK_N):
            n = start + tl.arange(0, BLOCK_N)
            inside = n < end
            page = tl.load(table + n // PAGE, mask=inside, other=0).to(tl.int64)
            keys = CACHE + (((page * (2 * HEADS // GROUP) + kv_head) * PAGE + n % PAGE) * D)[:, None] + d[None, :]
            k = tl.load(keys, mask=inside[:, None] & in_head, other=0.0)
            v = tl.load(keys + HEADS // GROUP * PAGE * D, mask=inside[:, None] & in_head, other=0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * row_scale[:, None]
            scores = tl.where(inside[None, :] & (n[None, :] <= position[:, None]), scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            output = tl.dot(weights.to(v.dtype), v, output * decay[:, None], input_precision="ieee")
            peak = new_peak

        part = (tl.load(FIRST_PART + row, mask=live, other=0) + begin // CHUNK).to(tl.int64) * HEADS + head
        total = tl.where(live, total, 1.0)
        tl.store(LSE + part, peak + tl.log2(total), mask=live)
        tl.store(PARTS + part[:, None] * D + d[None, :], output / total[:, None], mask=live[:, None] & in_head)


@triton.jit
def merge_parts(
    PARTS, LSE, FIRST_PART, OUT,
    HEADS: tl.constexpr, D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row, head, d = tl.program_id(0), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)
    first, end = tl.load(FIRST_PART + row), tl.load(FIRST_PART + row + 1)
    peak = tl.full([BLOCK_H], -1e30, tl.float32)
    total = tl.zeros([BLOCK_H], tl.float32)
    output = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
    for start in range(first, end, BLOCK_S):
        s = start + tl.arange(0, BLOCK_S)
        part, live = s.to(tl.int64)[None, :] * HEADS + head[:, None], (s < end)[None, :] & (head < HEADS)[:, None]
        lse = tl.load(LSE + part, mask=live, other=float("-inf"))
        inside = live[:, :, None] & (d < D)[None, None, :]
        parts = tl.load(PARTS + part[:, :, None] * D + d[None, None, :], mask=inside, other=0.0)
        new_peak = tl.maximum(peak, tl.max(lse, 1))
        weights, decay = tl.exp2(lse - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        output = output * decay[:, None] + tl.sum(parts * weights[:, :, None], 1)
        peak = new_peak
    out = OUT + (row.to(tl.int64) * HEADS + head)[:, None] * D + d[None, :]
    output = output / tl.maximum(total, 1e-30)[:, None]  # A padding row has no parts, and gets 0.
    tl.store(out, output, mask=(head < HEADS)[:, None] & (d < D)[None, :])


def attend(
    q: Tensor, tau: Tensor, positions: Tensor, lists: Tensor, cache: Tensor, tiles: Tiles, scratch: Tensor, out: Tensor
) -> None:
    """The tensors by row are those of `tiles.rows`. `scratch` is float32 [parts × heads × (size + 1)]."""
    (rows, heads, size), (_, _, kv_heads, page_size, _) = q.shape, cache.shape
    lse, parts = scratch.tensor_split([len(scratch) // (size + 1)])
    block_d, scale = max(16, triton.next_power_of_2(size)), LOG2_E / size**0.5
    # The 16-bit settings were the best of a search on an H100. Float32 must fit the 99 KiB of smaller cards.
    for which, (block_m, stages) in enumerate([(NARROW, 2), (WIDE, 3)]):
        block_n, warps, stages = (16, 8, 1) if q.dtype == torch.float32 else (64, 4, stages)
        if tiles.most[which]:
            attend_tiles[kv_heads, min(tiles.most[which], triton.cdiv(MOST_PROGRAMS[which], kv_heads))](
                q, cache, tau, positions, lists, tiles.bounds, tiles.first_part, parts, lse, scale,
                WHICH=which, FIELDS=TILE_FIELDS, CHUNK=CHUNK, PAGE=page_size, HEADS=heads, GROUP=heads // kv_heads,
                D=size, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_D=block_d, num_warps=warps, num_stages=stages, **FMA,
                maxnreg=DECODE_REGISTERS if block_m == NARROW else None,
            )  # fmt: skip
    merge_parts[rows, triton.cdiv(heads, 4)](
        parts,
        lse,
        tiles.first_part,
        out,
        HEADS=heads,
        D=size,
        BLOCK_H=4,
        BLOCK_S=8,
        BLOCK_D=block_d,
        num_warps=4,
        **FMA,
    )
