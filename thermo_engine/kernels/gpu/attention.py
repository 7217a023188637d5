"""Paged attention with a temperature for each slot and head, after the FlashAttention-2 algorithm.

One kernel serves decode, drafts, a shared prefix and prefill: it walks a list of tiles from `worklist.py`, and a second
kernel merges each row's partial results by their log-sum-exp. The list's length is read on the device, so that a
captured launch serves any lengths.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from thermo_engine.kernels.gpu import FMA
from thermo_engine.kernels.gpu.worklist import CHUNK, NARROW, TILE_FIELDS, WIDE
from thermo_engine.kernels.interface import Step

LOG2_E = 1.4426950408889634
# For narrow and for wide tiles. A program beyond the list's end leaves at once but is not free, so there are only
# enough to fill a GPU several times, and each may take several tiles.
MAX_PROGRAMS = (8192, 1024)
# Enough for three blocks on a multiprocessor. With 128 four fit, and an H200 is about 3% faster, but the kernel spills.
DECODE_REGISTERS = 168


@dataclass(frozen=True)
class Span:
    """The rows that one launch attends for, and where on the device their tiles are."""

    rows: slice
    max_tiles: tuple[int, int]  # Narrow and wide. In a graph these are bounds, and most steps have fewer.
    tiles: Tensor  # The whole step's.
    bounds: Tensor  # [3]: where in `tiles` the narrow ones start, the wide ones start, and those end.


# A layer's τ and a span of rows start anywhere, and each new alignment or size would otherwise be compiled anew.
@triton.jit(
    do_not_specialize=["width", "parts_per_row"],
    do_not_specialize_on_alignment=["TAU", "POSITIONS", "SLOTS", "GAINS", "BOUNDS"],
)
def attend_tiles(
    Q, CACHE, TAU, POSITIONS, SLOTS, GAINS, TABLES, TILES, BOUNDS, PARTS, LSE, scale, width, parts_per_row,
    WHICH: tl.constexpr, FIELDS: tl.constexpr, CHUNK: tl.constexpr, PAGE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    kv_head, m, d = tl.program_id(0), tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    in_head = (d < D)[None, :]
    for index in range(tl.load(BOUNDS + WHICH) + tl.program_id(1), tl.load(BOUNDS + WHICH + 1), tl.num_programs(1)):
        tile = TILES + index * FIELDS
        first_row, rows, chunk = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        row, live = first_row + m // GROUP, m // GROUP < rows
        table = TABLES + tl.load(SLOTS + first_row) * width
        begin = chunk * CHUNK
        end = tl.minimum(begin + CHUNK, tl.load(POSITIONS + first_row + rows - 1) + 1)
        head = kv_head * GROUP + m % GROUP
        query = row.to(tl.int64) * HEADS + head

        q = tl.load(Q + query[:, None] * D + d[None, :], mask=live[:, None] & in_head, other=0.0)
        tau = tl.load(TAU + tl.load(SLOTS + row, mask=live, other=0) * HEADS + head, mask=live, other=1.0)
        gain = tl.load(GAINS + row, mask=live, other=1.0)
        row_scale = scale / tl.where(gain == 1, tau, 1 + gain * (tau - 1))  # τ meets the scores in float32.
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

        part = (row * parts_per_row + chunk).to(tl.int64) * HEADS + head
        total = tl.where(live, total, 1.0)
        tl.store(LSE + part, peak + tl.log2(total), mask=live)
        tl.store(PARTS + part[:, None] * D + d[None, :], output / total[:, None], mask=live[:, None] & in_head)


@triton.jit(do_not_specialize=["parts_per_row"], do_not_specialize_on_alignment=["POSITIONS"])
def merge_parts(
    PARTS, LSE, POSITIONS, OUT, parts_per_row, CHUNK: tl.constexpr,
    HEADS: tl.constexpr, D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row, head, d = tl.program_id(0), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)
    first = row * parts_per_row
    end = first + (tl.load(POSITIONS + row) + CHUNK) // CHUNK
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


def attend(q: Tensor, tau: Tensor, step: Step, cache: Tensor, span: Span, scratch: Tensor, out: Tensor) -> None:
    """Fills the span's rows of `out`. `scratch` is float32 [parts × heads × (size + 1)], shared evenly by the rows."""
    q, out, positions, slots, gains = (x[span.rows] for x in (q, out, step.positions, step.slots, step.gains))
    (rows, heads, size), (_, _, kv_heads, page_size, _), tables = q.shape, cache.shape, step.state.tables
    lse, parts = scratch.tensor_split([len(scratch) // (size + 1)])
    parts_per_row = len(lse) // heads // rows
    block_d, scale = max(16, triton.next_power_of_2(size)), LOG2_E / size**0.5
    # The 16-bit settings were the best of a search on an H100. Float32 must fit the 99 KiB of smaller cards.
    for which, (block_m, stages) in enumerate([(NARROW, 2), (WIDE, 3)]):
        block_n, warps, stages = (16, 8, 1) if q.dtype == torch.float32 else (64, 4, stages)
        if span.max_tiles[which]:
            attend_tiles[kv_heads, min(span.max_tiles[which], triton.cdiv(MAX_PROGRAMS[which], kv_heads))](
                q, cache, tau, positions, slots, gains, tables, span.tiles, span.bounds, parts, lse,
                scale, tables.shape[1], parts_per_row,
                WHICH=which, FIELDS=TILE_FIELDS, CHUNK=CHUNK, PAGE=page_size, HEADS=heads, GROUP=heads // kv_heads,
                D=size, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_D=block_d, num_warps=warps, num_stages=stages, **FMA,
                maxnreg=DECODE_REGISTERS if block_m == NARROW else None,
            )  # fmt: skip
    merge_parts[rows, triton.cdiv(heads, 4)](
        parts, lse, positions, out, parts_per_row,
        CHUNK=CHUNK, HEADS=heads, D=size, BLOCK_H=4, BLOCK_S=8, BLOCK_D=block_d, num_warps=4, **FMA,
    )  # fmt: skip
