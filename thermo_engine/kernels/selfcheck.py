"""Runs a back end's kernels against the reference on its own device, at a model's shape."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thermo_engine.checkpoint import ModelConfig
from thermo_engine.errors import ThermoError
from thermo_engine.kernels.interface import Backend
from thermo_engine.kernels.plan import Draws
from thermo_engine.kernels.reference import ReferenceBackend
from thermo_engine.kernels.trial import Trial

AnyBackend = Backend[Any, Any]

# Of each row's norm. Rounding an input and an output to bfloat16 gives about 0.003; ignoring τ gives 0.2 or more.
BOUNDS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@dataclass(frozen=True)
class Finding:
    kernel: str
    passed: bool
    detail: str


def check_kernels(backend: AnyBackend, config: ModelConfig, only: str | None = None) -> list[Finding]:
    """It goes on after a failure, so that one run shows every fault."""
    reference, bound, findings = ReferenceBackend(backend.device, backend.dtype), BOUNDS[backend.dtype], []
    for kernel, operation in _operations(backend):
        if only not in (None, kernel):
            continue
        try:
            with backend.active():
                found, expected = (operation(Trial(each, config)).float() for each in (backend, reference))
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
    trial, c = Trial(backend, config), config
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
            sizes = [2, 7, 110, backend.most_traces, *([] if outputs == c.vocab else [backend.step_tokens])]
            weight = trial.weight(min(outputs, 4096), inputs).repeat(-(-outputs // 4096), 1)[:outputs]
            matrix, x = backend.pack((weight, None)), trial.noise(max(sizes), inputs)
            alone = backend.linear(x[:1], matrix)[0]
            differing |= {rows for rows in sizes if not torch.equal(backend.linear(x[:rows], matrix)[0], alone)}
        findings = [Finding("matmul", not differing, f"differs at {sorted(differing)} rows" if differing else "")]
        alone = trial.attend(trial.decode[:1])[0]
        findings.append(Finding("attention among other traces", torch.equal(trial.attend(trial.apart)[0], alone), ""))
        findings.append(
            Finding("attention over a shared prefix", torch.equal(trial.attend(trial.decode)[0], alone), "")
        )
        findings.append(Finding("attention in prefill", torch.equal(trial.attend(trial.prefill)[-1], alone), ""))
    return findings


def require_sound_kernels(backend: AnyBackend, config: ModelConfig, device_and_versions: str) -> None:
    """Checks once for each device, version of the kernels and model shape."""
    identity = hashlib.sha256(f"{device_and_versions} {backend.name} {backend.dtype} {config!r}".encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        identity.update(source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    passed = Path(home, "thermo-engine", "self-checks", identity.hexdigest()[:32])
    if os.path.exists(passed):
        return
    if failures := [finding for finding in check_kernels(backend, config) if not finding.passed]:
        what = "; ".join(f"{finding.kernel} ({finding.detail})" for finding in failures)
        raise ThermoError(
            f"--backend {backend.name} failed its self-check on {device_and_versions}: {what}. "
            "--backend reference runs on any device, and `thermo-engine check` says more"
        )
    with contextlib.suppress(OSError):  # With a read-only home, it checks each time.
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _operations(backend: AnyBackend) -> Iterator[tuple[str, Callable[[Trial], Tensor]]]:
    yield "embedding", _embed
    yield "matmul", _linear
    yield "SwiGLU", _swiglu
    yield "add and RMSNorm", _add_norm
    yield "QK-norm and RoPE", lambda trial: trial.store(trial.prefill, trial.prepare(trial.prefill))
    yield "attention in prefill", lambda trial: trial.attend(trial.prefill)
    yield "attention in decode", lambda trial: trial.attend(trial.apart)
    yield "attention over a shared prefix", lambda trial: trial.attend(trial.decode)
    if backend.graph_sizes or backend.captures_any_size:
        yield (
            "graph replay",
            lambda trial: trial.replay(trial.decode) if trial.backend is backend else trial.attend(trial.decode),
        )
    yield "sampling", _sample


def _embed(trial: Trial) -> Tensor:
    tokens = torch.tensor([99, 0, 41], dtype=torch.int32, device=trial.backend.device)
    return trial.backend.embed(tokens, trial.backend.pack((trial.weight(100, trial.config.hidden), None)))


def _linear(trial: Trial) -> Tensor:
    ops, hidden = trial.backend, trial.config.hidden
    matrix, x = ops.pack((trial.weight(200, hidden), trial.weight(1, 200)[0])), trial.noise(13, hidden)
    return torch.cat([ops.linear(x[:1], matrix), ops.linear(x, matrix, trial.noise(13, 200))])


def _swiglu(trial: Trial) -> Tensor:
    gate, up = ((trial.weight(trial.config.mlp, 64), None) for _ in range(2))
    return trial.backend.swiglu(trial.noise(5, 64), trial.backend.pack_gated(gate, up))


def _add_norm(trial: Trial) -> Tensor:
    residual, update = trial.noise(2, 5, trial.config.hidden)
    weight = trial.noise(trial.config.hidden)
    return torch.cat([trial.backend.add_norm(residual, addend, weight, 1e-6) for addend in (update, None)])


def _sample(trial: Trial) -> Tensor:
    """A few dozen tokens hold nearly all the mass, so that rounding does not tip a draw to a neighbour."""
    logits = trial.noise(3, trial.config.vocab)
    logits[:, :: max(trial.config.vocab // 40, 1)] += 20
    integers = [(i % 3, (i - 5) << 40, 9 * i, i % 4 * 5, -1, 0, 2) for i in range(12)]
    reals = [(i % 5 / 3, 1 - i % 3 / 5, i % 2 / 20, 1.05) for i in range(12)]
    draws = Draws(np.array(integers, np.int64), np.array(reals, np.float32), np.array([0, 1], np.int32), measure=True)
    plain = replace(draws, integers=np.pad(draws.integers[:, :5], [(0, 0), (0, 2)]), seen=draws.seen[:0])
    token, logprob, entropy = torch.cat([trial.backend.sample(logits, each) for each in (draws, plain)]).T
    return torch.stack([token.sin(), token.cos(), logprob, entropy], 1)  # Any other token is then a large error.
