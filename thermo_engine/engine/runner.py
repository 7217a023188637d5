"""Owns the KV cache's memory, and runs one plan through the decoder and the sampler."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thermo_engine.engine.decoder import Decoder
from thermo_engine.engine.pages import PagePool
from thermo_engine.errors import InputError
from thermo_engine.kernels.machine import usable_memory
from thermo_engine.kernels.plan import Plan

IDLE_BYTES = 128 << 20  # How far the prefix cache alone may grow the host's memory.


@dataclass(frozen=True)
class Outcome:
    logits: Tensor  # [outputs, vocab], on the device and valid until the next step.
    drawn: list[list[float]]  # For each draw: token, log-probability, decoding entropy, attention entropy.


class Runner:
    def __init__(self, decoder: Decoder[Any, Any], cache_bytes: int | None) -> None:
        config, backend = decoder.config, decoder.backend
        self.decoder = decoder
        self.backend = backend
        self.page_bytes = (
            config.layers * math.prod(backend.page_shape(config.kv_heads, config.head_dim)) * backend.dtype.itemsize
        )
        on_host = backend.device.type == "cpu"
        if cache_bytes is None:
            cache_bytes = (usable_memory() if on_host else torch.cuda.mem_get_info(backend.device)[0]) // 2
        pages = cache_bytes // self.page_bytes
        if pages == 0:
            raise InputError(f"--kv-cache of {cache_bytes:,} bytes is less than one page, {self.page_bytes:,} bytes")
        try:
            self._cache = backend.new_cache(config.layers, pages, config.kv_heads, config.head_dim)
        except (OSError, OverflowError, RuntimeError) as error:
            raise InputError(
                f"--kv-cache of {cache_bytes:,} bytes does not fit on {backend.device}; lower it"
            ) from error
        self._layer_caches = self._cache.unbind()
        # Reused, since fresh memory for each step's logits would cost as much as sampling from them.
        self._logits = torch.empty(backend.most_traces, config.vocab, dtype=torch.float32, device=backend.device)
        self.pool = PagePool(pages, backend.page_size, IDLE_BYTES // self.page_bytes if on_host else None)

    def run(self, plan: Plan) -> Outcome:
        backend, decoder, outputs = self.backend, self.decoder, len(plan.outputs)
        backend.copy_pages(self._cache, plan.copies)
        step = backend.prepare(plan, decoder.config.rope)
        entropy = torch.empty_like(step.tau) if plan.attention_entropy else None
        hidden = decoder.forward(step, self._layer_caches, entropy)
        if outputs < len(plan.tokens):
            hidden = hidden[torch.from_numpy(plan.outputs).to(backend.device)]
        logits = decoder.logits(hidden, self._logits[:outputs] if outputs <= len(self._logits) else None)

        drawn = np.zeros((len(plan.draws.integers), 4))
        drawn[:, :3] = backend.sample(logits, plan.draws).cpu().numpy()
        if entropy is not None:
            drawn[:, 3] = entropy.cpu().numpy().mean((0, 2), np.float64)[plan.outputs[plan.draws.integers[:, 0]]]
        return Outcome(logits, drawn.tolist())
