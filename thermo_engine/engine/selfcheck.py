"""Runs a back end's kernels, and then one whole replayed step, against the reference on its own device."""

import contextlib
import hashlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thermo_engine.checkpoint import ModelConfig, Weights
from thermo_engine.checkpoint.tensors import RandomTensors
from thermo_engine.engine.batch import Reading
from thermo_engine.engine.decoder import Decoder
from thermo_engine.engine.runner import DRAWS_AT_ONCE, Runner
from thermo_engine.engine.scheduler import Scheduler
from thermo_engine.engine.sequence import Request, Sequence, TauMap, TauSchedule
from thermo_engine.errors import ThermoError, option
from thermo_engine.kernels.interface import Backend, QKNormWeights, Step
from thermo_engine.kernels.reference import ReferenceBackend
from thermo_engine.kernels.state import DeviceState
from thermo_engine.kernels.step import DRAW_FORCED, NOT_FORCED, Rows, SamplingBatch, SlotArrays

Places = list[tuple[int, int]]  # The slot and position of each row.

PREFIX, TRACES = 512, 18  # Enough for a shared-prefix pass at any group size.
LENGTHS = [PREFIX + 40, *(PREFIX + 1 + trace % 3 for trace in range(1, TRACES)), 1, 17]  # The last two share nothing.


class KernelFixture:
    """One layer's cache, filled for traces that share a prefix and for two that do not."""

    def __init__(self, backend: Backend[Any, Any], config: ModelConfig) -> None:
        self.backend, self.config = backend, config
        self._random = np.random.default_rng(0)
        self.decode: Places = [(sequence, length - 1) for sequence, length in enumerate(LENGTHS)]
        self.apart: Places = [self.decode[0], *self.decode[TRACES:]]
        self.prefill: Places = [(0, position) for position in range(PREFIX - 30, LENGTHS[0])]

    def noise(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32)).to(self.backend.device)

    def weight(self, outputs: int, inputs: int) -> Tensor:
        return self.noise(outputs, inputs).div(inputs**0.5).to("cpu", self.backend.dtype)

    def prepare(self, rows: Places, attention_top: int = 0) -> Step:
        step: Step = self.backend.prepare(self._rows(rows)._replace(attention_top=attention_top), self.state)
        return step

    def store(self, rows: Places, step: Step, float32_q: bool = False) -> Tensor:
        return self.backend.rotate_and_store(self._qkv[self._indices(rows)], self._norm, step, self._cache, float32_q)

    def attend(self, rows: Places, key_bias: Tensor | None = None) -> Tensor:
        step = self.prepare(rows)
        q = self.store(rows, step, key_bias is not None)
        return self.backend.attend(q, self.state.taus[-1], step, self._cache, None, key_bias)

    def entropy(self, rows: Places, top: int) -> Tensor:
        step, out = self.prepare(rows, top), self.noise(len(rows), self.config.heads)
        self.backend.attend(self.store(rows, step), self.state.taus[-1], step, self._cache, out)
        return out

    @cached_property
    def _stored(self) -> dict[tuple[int, int], int]:
        """Every token that has keys and values of its own, numbered."""
        starts = [0, *[PREFIX] * (TRACES - 1), 0, 0]
        rows = [(s, p) for s, (start, end) in enumerate(zip(starts, LENGTHS, strict=True)) for p in range(start, end)]
        return {row: index for index, row in enumerate(rows)}

    def _indices(self, rows: Places) -> list[int]:
        return [self._stored[row] for row in rows]

    @cached_property
    def _qkv(self) -> Tensor:
        config = self.config
        shape = len(self._stored), (config.heads + 2 * config.kv_heads) * config.head_dim
        return torch.from_numpy(1.5 * np.random.default_rng(1).standard_normal(shape, np.float32)).to(
            self.backend.device
        )

    @cached_property
    def _norm(self) -> QKNormWeights | None:
        weights = torch.from_numpy(np.random.default_rng(2).uniform(1, 2, (2, self.config.head_dim)))
        q, k = map(self.backend.vector, weights)
        kind = self.config.qk_norm
        return None if kind == "none" else QKNormWeights(q, k, self.config.norm_eps, before_rope=kind == "before_rope")

    @cached_property
    def state(self) -> DeviceState:
        config, size, pages = self.config, self.backend.page_size, 0
        slots = SlotArrays(len(LENGTHS), -(-max(LENGTHS) // size), config.layers, config.heads)
        for slot, position in reversed(self._stored):
            if position % size == 0:
                slots.tables[slot, position // size] = pages = pages + 1
        slots.tables[1:TRACES, : PREFIX // size] = slots.tables[0, : PREFIX // size]
        slots.taus[-1] = np.random.default_rng(3).uniform(0.6, 1.4, slots.taus[-1].shape)
        slots.integers[:] = [((slot - 5) << 40, slot % 4 * 5, 20) for slot in range(len(LENGTHS))]
        slots.reals[:, :3] = [(slot % 5 / 3, 1 - slot % 3 / 5, slot % 2 / 20) for slot in range(len(LENGTHS))]
        slots.reals[:12, 3:6], slots.biases[:12, 0] = (1.05, 0.5, 0.1), (1, 21, 50)  # The first 12 have penalties.
        state = self.backend.new_state(slots, config, pages + 1)
        state.cached_tokens.copy_(torch.arange(size) * 997 % config.vocab)
        return state

    @cached_property
    def _cache(self) -> Tensor:
        config = self.config
        cache = self.backend.new_cache(1, len(self.state.cached_tokens), config.kv_heads, config.head_dim)[0]
        cache.view(torch.int16).fill_(-1)  # NaN, in every format.
        self.backend.rotate_and_store(self._qkv, self._norm, self.prepare(list(self._stored)), cache)
        return cache

    def _rows(self, places: Places) -> Rows:
        slots, positions = np.array(places).T
        rows = Rows(positions, positions, slots, np.array([1, 1, 0.5, 0], np.float32)[(positions + 1) % 4])
        self.state.update(rows)
        return rows


AnyBackend = Backend[Any, Any]

# Of each row's norm. Rounding an input and an output to bfloat16 gives about 0.003; ignoring τ gives 0.2 or more.
BOUNDS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
WHOLE_STEP, _ROUNDINGS_IN_A_STEP = "a whole replayed step", 4  # The errors of its kernels add up.


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    kernel: str
    passed: bool
    detail: str


def check_kernels(backend: AnyBackend, config: ModelConfig, only: str | None = None) -> list[Finding]:
    """Runs each check. It goes on after a failure, so that one run shows every fault."""
    reference, findings = ReferenceBackend(backend.device, backend.dtype), []
    for kernel, operation in _operations(config, backend.cache_dtype):
        if only not in (None, kernel):
            continue
        bound = BOUNDS[backend.dtype] * (_ROUNDINGS_IN_A_STEP if kernel == WHOLE_STEP else 1)
        try:
            with backend.active():
                found, expected = (operation(KernelFixture(each, config)).float() for each in (backend, reference))
            error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
            findings.append(Finding(kernel, error <= bound, f"relative error {error:.1e}, of {bound:g} allowed"))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            last_line = [*str(error).strip().splitlines()[-1:], ""][0]
            findings.append(Finding(kernel, False, f"{type(error).__name__}: {last_line}"))
    return findings


def check_invariance(backend: AnyBackend, config: ModelConfig) -> list[Finding]:
    """Whether a row's bits are the same in other batches. Where they are not, tokens may depend on the batch."""
    fixture, c = KernelFixture(backend, config), config
    with backend.active():
        differing: set[int] = set()
        width = c.heads * c.head_dim
        for outputs, inputs in [
            (width + 2 * c.kv_heads * c.head_dim, c.hidden),
            (c.hidden, width),
            (2 * c.mlp, c.hidden),
            (c.hidden, c.mlp),
            (c.vocab, c.hidden),
        ]:
            sizes = [
                2,
                7,
                110,
                DRAWS_AT_ONCE,
                *([] if outputs == c.vocab else [backend.max_traces, backend.step_tokens]),
            ]
            weight = fixture.weight(min(outputs, 4096), inputs).repeat(-(-outputs // 4096), 1)[:outputs]
            matrix, x = backend.pack((weight, None)), fixture.noise(max(sizes), inputs)
            alone = backend.linear(x[:1], matrix)[0]
            differing |= {rows for rows in sizes if not torch.equal(backend.linear(x[:rows], matrix)[0], alone)}
        findings = [Finding("matmul", not differing, f"differs at {sorted(differing)} rows" if differing else "")]
        alone = fixture.attend(fixture.decode[:1])[0]
        findings.append(
            Finding("attention among other traces", torch.equal(fixture.attend(fixture.apart)[0], alone), "")
        )
        findings.append(
            Finding("attention over a shared prefix", torch.equal(fixture.attend(fixture.decode)[0], alone), "")
        )
        findings.append(Finding("attention in prefill", torch.equal(fixture.attend(fixture.prefill)[-1], alone), ""))
    return findings


def require_sound_kernels(backend: AnyBackend, config: ModelConfig, device_and_versions: str) -> None:
    """Checks once for each device, version of the kernels and model shape."""
    identity = hashlib.sha256(f"{device_and_versions} {backend.name} {backend.dtype} {config!r}".encode())
    for source in sorted(
        file for part in ("engine", "kernels") for file in (Path(__file__).parents[1] / part).rglob("*.py")
    ):
        identity.update(source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    passed = Path(home, "thermo-engine", "self-checks", identity.hexdigest()[:32])
    if os.path.exists(passed):
        return
    if failures := [finding for finding in check_kernels(backend, config) if not finding.passed]:
        what = "; ".join(f"{finding.kernel} ({finding.detail})" for finding in failures)
        raise ThermoError(
            f"{option('backend', backend.name)} failed its self-check on {device_and_versions}: {what}. "
            f"{option('backend', 'reference')} runs on any device, and `thermo-engine check` says more"
        )
    with contextlib.suppress(OSError):  # With a read-only home, it checks each time.
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _operations(
    config: ModelConfig, cache_dtype: torch.dtype
) -> Iterator[tuple[str, Callable[[KernelFixture], Tensor]]]:
    yield "embedding", _embed
    yield "matmul", _linear
    yield "SwiGLU", _swiglu
    yield "add and RMSNorm", _add_norm
    yield "QK-norm and RoPE", lambda fixture: fixture.store(fixture.prefill, fixture.prepare(fixture.prefill))
    yield "attention in prefill", lambda fixture: fixture.attend(fixture.prefill)
    yield "attention in decode", lambda fixture: fixture.attend(fixture.apart)
    yield "attention over a shared prefix", lambda fixture: fixture.attend(fixture.decode)
    if "k" in config.biases and config.qk_norm == "none" and cache_dtype != torch.float32:
        yield "attention with key biases", _attend_with_key_bias
    yield "attention entropy", lambda fixture: fixture.entropy(fixture.decode[:TRACES], 32)
    yield "sampling", _sample
    yield WHOLE_STEP, _whole_step


def _embed(fixture: KernelFixture) -> Tensor:
    tokens = torch.tensor([99, 0, 41], dtype=torch.int32, device=fixture.backend.device)
    return fixture.backend.embed(tokens, fixture.backend.pack((fixture.weight(100, fixture.config.hidden), None)))


def _linear(fixture: KernelFixture) -> Tensor:
    ops, hidden = fixture.backend, fixture.config.hidden
    matrix, x = ops.pack((fixture.weight(200, hidden), fixture.weight(1, 200)[0])), fixture.noise(13, hidden)
    return torch.cat([ops.linear(x[:1], matrix), ops.linear(x, matrix, fixture.noise(13, 200))])


def _swiglu(fixture: KernelFixture) -> Tensor:
    gate, up = ((fixture.weight(fixture.config.mlp, 64), None) for _ in range(2))
    return fixture.backend.swiglu(fixture.noise(5, 64), fixture.backend.pack_gated(gate, up))


def _add_norm(fixture: KernelFixture) -> Tensor:
    residual, update = fixture.noise(2, 5, fixture.config.hidden)
    weight = fixture.noise(fixture.config.hidden)
    return torch.cat([fixture.backend.add_norm(residual, addend, weight, 1e-6) for addend in (update, None)])


def _attend_with_key_bias(fixture: KernelFixture) -> Tensor:
    bias = fixture.noise(fixture.config.kv_heads, fixture.config.head_dim)
    bias[:, -2:] *= 100
    return fixture.attend(fixture.decode, bias)


def _sample(fixture: KernelFixture) -> Tensor:
    """A few dozen tokens hold nearly all the mass, so that rounding does not tip a draw to a neighbour."""
    logits = fixture.noise(3, fixture.config.vocab)
    logits[:, :: max(fixture.config.vocab // 40, 1)] += 20
    table = np.array([(slot // 7, slot, 0, 9 * slot, NOT_FORCED) for slot in range(20)], np.int32)
    out = logits.new_empty(len(table), 3)
    for draws, penalised in (slice(12), True), (slice(12, None), False):
        fixture.backend.sample(logits, SamplingBatch(table[draws], True, penalised), fixture.state, out[draws])
    token, logprob, entropy = out.T
    return torch.stack([token.sin(), token.cos(), logprob, entropy], 1)  # Any other token is then a large error.


def _whole_step(fixture: KernelFixture) -> Tensor:
    """The logits of a decode step of three traces, through the scheduler, the runner and a graph.

    The model has the real one's attention, in two thin layers. The traces have forked, the step opens a new page, and
    it takes its tokens on the device from the step before. Those were forced, so that rounding cannot change them.
    """
    backend, config = fixture.backend, replace(fixture.config, layers=2, mlp=256, vocab=512, max_positions=1024)
    page_bytes = math.prod(backend.page_shape(config.kv_heads, config.head_dim)) * backend.cache_dtype.itemsize
    runner = Runner(Decoder(config, Weights(config, RandomTensors(config)), backend), 16 * config.layers * page_bytes)
    scheduler = Scheduler(runner.slots, runner.pool, runner.costs, backend.step_tokens)
    logits: list[Tensor] = []
    prompt = np.arange(backend.page_size, dtype=np.int32)
    request = Request(prompt, TauSchedule.constant(len(prompt) - 1), max_tokens=3)
    taus = np.random.default_rng(0).uniform(0.6, 1.4, (3, config.layers, config.heads))
    scheduler.waiting.add([Sequence(request, TauMap.filled(tau, *tau.shape), i) for i, tau in enumerate(taus)])
    for is_last in (False, False, True):  # The shared prompt, its last token under each τ, and the decode step.
        step = scheduler.schedule()
        assert step
        step.draws.table[:, DRAW_FORCED] = 100 + step.slots
        if is_last:
            step.readings.append(Reading(lambda _, rows, __: logits.append(rows.clone()), 0, range(len(taus))))
        runner.launch(step)
        scheduler.advance(step)
        scheduler.batch.defer(step)
    return logits[0]
