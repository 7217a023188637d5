"""Every operation in plain torch: slow, readable, and what the other back ends are tested against."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from thermo_engine.kernels.interface import Backend, Projection, QKNormWeights, Step
from thermo_engine.kernels.state import DeviceState, upload
from thermo_engine.kernels.step import FAILED, NOT_FORCED, SLOT_GATE, Rows, SamplingBatch

_QUERIES_AT_ONCE, _OUTPUTS_AT_ONCE = 32, 16384  # So that float32 scores and weights need little memory.


class ReferenceBackend(Backend[Projection, Step]):
    """Every operation in plain torch. It runs on any device, with no graphs."""

    name = "reference"

    def pack(self, *parts: Projection) -> Projection:
        weight = torch.cat([weight for weight, _ in parts]).to(self.device, self.dtype)
        if all(bias is None for _, bias in parts):
            return weight, None
        return weight, self.vector(torch.cat([torch.zeros(len(w)) if b is None else b.float() for w, b in parts]))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """A program may have let CUDA round float32 products to TF32."""
        matmul = torch.backends.cuda.matmul
        with contextlib.ExitStack() as restore:
            if self.device.type == "cuda" and matmul.fp32_precision == "tf32":
                restore.callback(setattr, matmul, "allow_tf32", True)
                matmul.allow_tf32 = False
            yield

    def prepare(self, rows: Rows, state: DeviceState) -> Step:
        tokens, positions, slots = (upload(values.astype(np.int32), self.device) for values in rows[:3])
        return Step(tokens, positions, slots, upload(rows.gains, self.device), rows.attention_top, state)

    def store_tokens(self, step: Step) -> None:
        pending = step.tokens < 0
        tokens, _, entropies = step.state.sampled[~step.tokens[pending]].T
        step.tokens[pending] = tokens.clamp(min=0).int()
        step.gains[pending] *= entropies > step.state.reals[step.slots[pending], SLOT_GATE]
        step.state.cached_tokens[self._places(step)] = step.tokens

    def _places(self, step: Step) -> tuple[Tensor, Tensor]:
        """Each row's page, and its offset there."""
        page_size = step.state.page_size
        return step.state.tables[step.slots, step.positions // page_size], step.positions % page_size

    def embed(self, tokens: Tensor, matrix: Projection) -> Tensor:
        return matrix[0][tokens].float()

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, float32_out: bool = False
    ) -> Tensor:
        if update is not None:
            residual += update
        return rms_norm(residual, weight, eps)

    def linear(self, x: Tensor, matrix: Projection, out: Tensor | None = None) -> Tensor:
        return self.precise_linear(x.to(self.dtype).float(), matrix, out)

    def precise_linear(self, x: Tensor, matrix: Projection, out: Tensor | None = None) -> Tensor:
        weight, bias = matrix
        y = torch.cat([x @ part.float().T for part in weight.split(_OUTPUTS_AT_ONCE)], dim=1, out=out)
        return y if bias is None else y.add_(bias)

    def swiglu(self, x: Tensor, matrix: Projection) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    def rotate_and_store(
        self, qkv: Tensor, norm: QKNormWeights | None, step: Step, cache: Tensor, float32_q: bool = False
    ) -> Tensor:
        _, _, kv_heads, _, head_dim = cache.shape
        q, k, v = qkv.unflatten(1, (-1, head_dim)).tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if norm and norm.before_rope:
            q, k = rms_norm(q, norm.q, norm.eps), rms_norm(k, norm.k, norm.eps)
        q, k = (rotate(x, step.positions, step.state) for x in (q, k))
        if norm and not norm.before_rope:
            q, k = rms_norm(q, norm.q, norm.eps), rms_norm(k, norm.k, norm.eps)
        pages, offsets = self._places(step)
        cache[pages, :, :, offsets] = torch.stack([k, v], dim=1).to(cache.dtype)
        return q

    def attend(
        self,
        q: Tensor,
        tau: Tensor,
        step: Step,
        cache: Tensor,
        entropy: Tensor | None = None,
        key_bias: Tensor | None = None,
    ) -> Tensor:
        _, heads, head_dim = q.shape
        out = torch.empty_like(q)
        tau = row_taus(tau, step)
        for slot in step.slots.unique():
            own = torch.nonzero(step.slots == slot)[:, 0]
            length = int(step.positions[own].max()) + 1
            pages = step.state.tables[slot, : -(-length // cache.shape[3])]
            past = cache[pages].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length].float()
            if key_bias is not None:
                past[0] += rotate(key_bias, torch.arange(length, device=q.device), step.state).transpose(0, 1)
            k, v = past.repeat_interleave(heads // past.shape[1], dim=1)  # Each [heads, length, head_dim].
            for rows in own.split(_QUERIES_AT_ONCE):
                scores = torch.einsum("rhd,hnd->rhn", q[rows], k) / (tau[rows, :, None] * head_dim**0.5)
                future = torch.arange(length, device=q.device) > step.positions[rows, None, None]
                scores = scores.masked_fill(future, -torch.inf)
                out[rows] = torch.einsum("rhn,hnd->rhd", scores.softmax(-1), v)
                if entropy is not None:
                    entropy[rows] = entropy_of(scores.topk(min(step.attention_top, length)).values)
        return out.flatten(1)

    def sample(self, logits: Tensor, draws: SamplingBatch, state: DeviceState, out: Tensor) -> None:
        for index, (output, slot, leader, position, token) in enumerate(draws.table.tolist()):
            rng_key, top_k, _ = state.integers[slot].tolist()
            temperature, top_p, min_p = state.reals[slot, :3].tolist()
            own = logits[output].double()
            if not own.isfinite().all():
                out[index] = out.new_tensor([FAILED, 0, 0])
                continue
            if token == NOT_FORCED:
                scores = penalise(own, state, slot, leader, position) if draws.penalised else own
                token = choose(scores, temperature, top_k, top_p, min_p, rng_key, position)
            out[index] = out.new_tensor([token, float(own.log_softmax(0)[token]), float(entropy_of(own))])


def row_taus(tau: Tensor, step: Step) -> Tensor:
    """[rows, heads]. A gain of 1 gives τ itself, which the formula could miss by a last bit."""
    full, gains = tau[step.slots], step.gains[:, None]
    return torch.where(gains == 1, full, 1 + gains * (full - 1))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rotate(x: Tensor, positions: Tensor, state: DeviceState) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = state.cos[positions, None], state.sin[positions, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def entropy_of(scores: Tensor) -> Tensor:
    entropy: Tensor = torch.special.entr(scores.softmax(-1)).sum(-1)
    return entropy


def penalise(logits: Tensor, state: DeviceState, slot: int, leader: int, position: int) -> Tensor:
    tokens, amounts, ends = state.biases[slot].T
    scores = logits.index_add(0, tokens.long(), (amounts * (position < ends)).to(logits.dtype))
    repetition, presence, frequency = state.reals[slot, 3:6].tolist()
    if (repetition, presence, frequency) == (1, 0, 0):
        return scores
    seen = state.cached_tokens[state.tables[leader]].flatten()[:position]
    scores[seen] = torch.where(scores[seen] > 0, scores[seen] / repetition, scores[seen] * repetition)
    counts = seen[int(state.integers[slot, 2]) :].bincount(minlength=len(scores))
    penalised: Tensor = scores - frequency * counts - presence * (counts > 0)
    return penalised


def choose(
    scores: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, rng_key: int, position: int
) -> int:
    """Draws a token, and draws again among the likelier ones while it lies outside the top-p nucleus."""
    if temperature == 0:
        return int(scores.argmax())
    weights = ((scores - scores.max()) / temperature).exp()
    if 0 < top_k < len(scores):
        weights[scores < scores.topk(top_k).values[-1]] = 0
    nucleus = top_p * weights.sum()
    weights[weights < min_p] = 0
    for attempt in itertools.count():
        running = weights.cumsum(0)
        token = int(torch.searchsorted(running, uniform(rng_key, position, attempt) * running[-1], right=True))
        weights = torch.where(weights > weights[token], weights, 0)
        if weights.sum() < nucleus or not weights.any():
            break
    return token


def uniform(rng_key: int, position: int, attempt: int) -> float:
    """The first word of Philox4x32-10, as a number strictly between 0 and 1 that float32 holds exactly."""
    word = 0xFFFFFFFF
    a, b, c, d, low, high = position, attempt, 0, 0, rng_key & word, rng_key >> 32 & word
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = second >> 32 ^ b ^ low, second & word, first >> 32 ^ d ^ high, first & word
        low, high = (low + 0x9E3779B9) & word, (high + 0xBB67AE85) & word
    return ((a >> 9) + 0.5) / 2**23
