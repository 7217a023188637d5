"""The work between matmuls, a launch for each: residual add with RMSNorm, QK-norm with RoPE and the KV write, SwiGLU.

Each reads float32, computes in float32, and rounds once, to the dtype of its output.
"""

import triton
import triton.language as tl
from torch import Tensor

from thermo_engine.kernels.gpu import FMA
from thermo_engine.kernels.interface import QKNormWeights, Step


@triton.jit
def cache_place(POSITIONS, SLOTS, TABLES, row, rows, width, PAGE: tl.constexpr):
    """A row's position, whether it is a real row, and its page. Padding has a negative position, and writes nothing."""
    position = tl.load(POSITIONS + row, mask=row < rows, other=-1)
    real = position >= 0
    slot = tl.load(SLOTS + row, mask=real, other=0)
    return position, real, tl.load(TABLES + slot * width + position // PAGE, mask=real, other=0).to(tl.int64)


@triton.jit(do_not_specialize=["rows", "width"])
def store_row_tokens(
    TOKENS,
    POSITIONS,
    SLOTS,
    TABLES,
    GAINS,
    REALS,
    SAMPLED,
    CACHED,
    rows,
    width,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position, real, page = cache_place(POSITIONS, SLOTS, TABLES, row, rows, width, PAGE)
    token = tl.load(TOKENS + row, mask=real, other=0)
    drawn = tl.load(SAMPLED + (-1 - token) * 3, mask=token < 0, other=0.0)
    entropy = tl.load(SAMPLED + (-1 - token) * 3 + 2, mask=token < 0, other=0.0)
    gate = tl.load(REALS + tl.load(SLOTS + row, mask=real, other=0) * 7 + 6)
    tl.store(GAINS + row, tl.zeros_like(gate), mask=(token < 0) & (entropy <= gate))
    token = tl.where(token < 0, tl.maximum(drawn, 0.0).to(tl.int32), token)
    tl.store(TOKENS + row, token, mask=real)
    tl.store(CACHED + page * PAGE + position % PAGE, token, mask=real)


def store_tokens(step: Step) -> None:
    rows, state = len(step.tokens), step.state
    store_row_tokens[(triton.cdiv(rows, 128),)](
        step.tokens, step.positions, step.slots, state.tables, step.gains, state.reals, state.sampled,
        state.cached_tokens, rows, state.tables.shape[1], PAGE=state.page_size, BLOCK=128, num_warps=4, **FMA,
    )  # fmt: skip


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


@triton.jit(do_not_specialize=["rows", "width"])
def rotate_heads(
    QKV, COS, SIN, Q_NORM, K_NORM, POSITIONS, SLOTS, TABLES, Q, CACHE, rows, width, eps,
    NORM_FIRST: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    line = (tl.program_id(0).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]  # One head of q, k or v.
    row, head, i = line // (HEADS + 2 * KV_HEADS), line % (HEADS + 2 * KV_HEADS), tl.arange(0, BLOCK_D)[None, :]
    is_query, is_key = head < HEADS, (head >= HEADS) & (head < HEADS + KV_HEADS)
    inside = (row < rows) & (i < HALF)
    position, real, page = cache_place(POSITIONS, SLOTS, TABLES, row, rows, width, PAGE)
    first = tl.load(QKV + line * 2 * HALF + i, mask=inside, other=0.0)
    second = tl.load(QKV + line * 2 * HALF + HALF + i, mask=inside, other=0.0)

    if Q_NORM is not None and NORM_FIRST:
        first, second = norm_heads(first, second, is_query, is_key, Q_NORM, K_NORM, i, eps, HALF)
    cos = tl.load(COS + position * HALF + i, mask=inside & real & (is_query | is_key), other=1.0)
    sin = tl.load(SIN + position * HALF + i, mask=inside & real & (is_query | is_key), other=0.0)
    first, second = first * cos - second * sin, second * cos + first * sin
    if Q_NORM is not None and not NORM_FIRST:
        first, second = norm_heads(first, second, is_query, is_key, Q_NORM, K_NORM, i, eps, HALF)

    query = Q + (row * HEADS + head) * 2 * HALF + i
    tl.store(query, first, mask=inside & is_query)
    tl.store(query + HALF, second, mask=inside & is_query)
    stored = CACHE + ((page * 2 * KV_HEADS + head - HEADS) * PAGE + position % PAGE) * 2 * HALF + i
    tl.store(stored, first, mask=inside & real & (head >= HEADS))
    tl.store(stored + HALF, second, mask=inside & real & (head >= HEADS))


def rotate_and_store(qkv: Tensor, norm: QKNormWeights | None, step: Step, cache: Tensor, q: Tensor) -> None:
    (rows, heads, size), (_, _, kv_heads, page_size, _) = q.shape, cache.shape
    state = step.state
    q_norm, k_norm, eps, first = (norm.q, norm.k, norm.eps, norm.before_rope) if norm else (None, None, 0.0, False)
    rotate_heads[(triton.cdiv(rows * (heads + 2 * kv_heads), 32),)](
        qkv, state.cos, state.sin, q_norm, k_norm, step.positions, step.slots, state.tables, q, cache,
        rows, state.tables.shape[1], eps,
        NORM_FIRST=first, HEADS=heads, KV_HEADS=kv_heads, HALF=size // 2, PAGE=page_size,
        BLOCK_H=32, BLOCK_D=triton.next_power_of_2(size // 2), num_warps=8, **FMA,
    )  # fmt: skip
