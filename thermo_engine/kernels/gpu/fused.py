"""The work between matmuls, a launch for each: residual add with RMSNorm, QK-norm with RoPE and the KV write, SwiGLU.

Each reads float32, computes in float32, and rounds once, to the dtype of its output.
"""

import triton
import triton.language as tl
from torch import Tensor

from thermo_engine.kernels.gpu import FMA
from thermo_engine.kernels.interface import QKNorm, Step


@triton.jit
def add_norm_rows(RESIDUAL, UPDATE, WEIGHT, OUT, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + i, i < WIDTH
    x = tl.load(RESIDUAL + at, mask=inside, other=0.0)
    if UPDATE is not None:
        x += tl.load(UPDATE + at, mask=inside, other=0.0)
        tl.debug_barrier()  # In a narrow row several warps hold the same elements, and all must have read them.
        tl.store(RESIDUAL + at, x, mask=inside)
    scale = tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)
    tl.store(OUT + at, x * scale * tl.load(WEIGHT + i, mask=inside, other=0.0), mask=inside)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
    rows, width = residual.shape
    block = triton.next_power_of_2(width)
    add_norm_rows[(rows,)](
        residual, update, weight, out, eps, WIDTH=width, BLOCK=block, num_warps=4 if block <= 2048 else 8, **FMA
    )


@triton.jit
def swiglu_blocks(GATE_UP, OUT, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(GATE_UP + row * 2 * WIDTH + i, mask=i < WIDTH, other=0.0)
    up = tl.load(GATE_UP + row * 2 * WIDTH + WIDTH + i, mask=i < WIDTH, other=0.0)
    small = tl.exp(-tl.abs(gate))
    tl.store(OUT + row * WIDTH + i, gate * up * tl.where(gate > 0, 1.0, small) / (1 + small), mask=i < WIDTH)


def swiglu(gate_up: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    swiglu_blocks[rows, triton.cdiv(width, 1024)](gate_up, out, WIDTH=width, BLOCK=1024, num_warps=4, **FMA)


@triton.jit
def norm_heads(first, second, is_query, is_key, Q_NORM, K_NORM, i, eps, HALF: tl.constexpr):
    """RMSNorm of each query and key, given as its two halves. Values pass through."""
    weight, normed = tl.where(is_query, Q_NORM + i, K_NORM + i), is_query | is_key
    scale = tl.where(normed, tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None], 1.0)
    first *= scale * tl.load(weight, mask=normed & (i < HALF), other=1.0)
    second *= scale * tl.load(weight + HALF, mask=normed & (i < HALF), other=1.0)
    return first, second


@triton.jit(do_not_specialize=["rows"])
def rotate_heads(
    QKV, COS, SIN, Q_NORM, K_NORM, SLOTS, Q, CACHE, rows, eps,
    NORM_FIRST: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    line = (tl.program_id(0).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]  # One head of q, k or v.
    row, head, i = line // (HEADS + 2 * KV_HEADS), line % (HEADS + 2 * KV_HEADS), tl.arange(0, BLOCK_D)[None, :]
    is_query, is_key = head < HEADS, (head >= HEADS) & (head < HEADS + KV_HEADS)
    inside = (row < rows) & (i < HALF)
    first = tl.load(QKV + line * 2 * HALF + i, mask=inside, other=0.0)
    second = tl.load(QKV + line * 2 * HALF + HALF + i, mask=inside, other=0.0)

    if Q_NORM is not None and NORM_FIRST:
        first, second = norm_heads(first, second, is_query, is_key, Q_NORM, K_NORM, i, eps, HALF)
    cos = tl.load(COS + row * HALF + i, mask=inside & (is_query | is_key), other=1.0)
    sin = tl.load(SIN + row * HALF + i, mask=inside & (is_query | is_key), other=0.0)
    first, second = first * cos - second * sin, second * cos + first * sin
    if Q_NORM is not None and not NORM_FIRST:
        first, second = norm_heads(first, second, is_query, is_key, Q_NORM, K_NORM, i, eps, HALF)

    query = Q + (row * HEADS + head) * 2 * HALF + i
    tl.store(query, first, mask=inside & is_query)
    tl.store(query + HALF, second, mask=inside & is_query)
    slot = tl.load(SLOTS + row, mask=row < rows, other=-1).to(tl.int64)  # A padding row has -1, and writes nothing.
    stored = CACHE + ((slot // PAGE * 2 * KV_HEADS + head - HEADS) * PAGE + slot % PAGE) * 2 * HALF + i
    tl.store(stored, first, mask=inside & (head >= HEADS) & (slot >= 0))
    tl.store(stored + HALF, second, mask=inside & (head >= HEADS) & (slot >= 0))


def rotate_and_store(qkv: Tensor, norm: QKNorm | None, step: Step, slots: Tensor, cache: Tensor, q: Tensor) -> None:
    (rows, heads, size), (_, _, kv_heads, page_size, _) = q.shape, cache.shape
    q_norm, k_norm, eps, first = (norm.q, norm.k, norm.eps, norm.before_rope) if norm else (None, None, 0.0, False)
    rotate_heads[(triton.cdiv(rows * (heads + 2 * kv_heads), 32),)](
        qkv, step.cos, step.sin, q_norm, k_norm, slots, q, cache, rows, eps,
        NORM_FIRST=first, HEADS=heads, KV_HEADS=kv_heads, HALF=size // 2, PAGE=page_size,
        BLOCK_H=32, BLOCK_D=triton.next_power_of_2(size // 2), num_warps=8, **FMA,
    )  # fmt: skip
