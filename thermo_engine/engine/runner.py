"""Owns the KV cache's memory, and launches one plan through the decoder and the sampler."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thermo_engine.engine.decoder import Decoder
from thermo_engine.engine.graphs import Graphs
from thermo_engine.engine.pages import PagePool
from thermo_engine.engine.request import Drawn
from thermo_engine.errors import InputError, ThermoError
from thermo_engine.kernels import transfer
from thermo_engine.kernels.machine import usable_memory
from thermo_engine.kernels.plan import Plan

IDLE_BYTES = 128 << 20  # How far the prefix cache alone may grow the host's memory.
WORKING_BYTES = 1536 << 20  # Left free on a GPU for activations, graphs and cuBLAS.


@dataclass(frozen=True)
class Flight:
    """A step that the device may still be computing."""

    logits: Tensor
    entropy: Tensor | None  # [outputs, layers, heads]
    table: Callable[[], Tensor]  # A row for each draw: the fields of `Drawn`, then top ids, then top log-probabilities.
    top: int

    def drawn(self) -> list[Drawn]:
        rows, top = self.table().tolist(), self.top
        if not top:
            return [Drawn(int(token), *measures) for token, *measures in rows]
        tops = (list(zip(map(int, row[-2 * top : -top]), row[-top:], strict=True)) for row in rows)
        return [Drawn(int(row[0]), *row[1 : -2 * top])._replace(top=best) for row, best in zip(rows, tops, strict=True)]


class Runner:
    def __init__(self, decoder: Decoder[Any, Any], cache_bytes: int | None) -> None:
        config, backend = decoder.config, decoder.backend
        self.decoder = decoder
        self.backend = backend
        self.watch: Callable[[Plan], None] | None = None  # Shown each plan before it runs.
        # Reused, since fresh memory for each step's logits would cost a CPU as much as sampling from them.
        self._logits = torch.empty(backend.most_traces, config.vocab, dtype=torch.float32, device=backend.device)
        self._last_tokens = self._logits.new_empty(0)  # The previous step's draws.

        page = math.prod(backend.page_shape(config.kv_heads, config.head_dim))
        self.page_bytes = config.layers * page * backend.cache_dtype.itemsize
        size = _default_cache_bytes(backend.device) if cache_bytes is None else cache_bytes
        pages = size // self.page_bytes
        if pages <= 0 and cache_bytes is None:
            raise ThermoError(f"the weights leave no room for a KV cache on {backend.device}; {_MEMORY_ADVICE}")
        if pages <= 0:
            raise InputError(f"--kv-cache of {size:,} bytes is less than one page, {self.page_bytes:,} bytes")
        try:
            self._cache = backend.new_cache(config.layers, pages, config.kv_heads, config.head_dim)
        except (OSError, OverflowError, RuntimeError) as error:
            raise InputError(f"--kv-cache of {size:,} bytes does not fit on {backend.device}; lower it") from error
        self._layer_caches = self._cache.unbind()
        on_host = backend.device.type == "cpu"
        self.pool = PagePool(pages, backend.page_size, IDLE_BYTES // self.page_bytes if on_host else None)
        with backend.active():
            self.graphs = Graphs(decoder, self._layer_caches)

    def launch(self, plan: Plan) -> Flight:
        """Nothing in it waits for the device."""
        backend, outputs = self.backend, len(plan.outputs)
        if self.watch:
            self.watch(plan)
        with memory_advice(), backend.active():
            backend.copy_pages(self._cache, plan.copies)
            hidden, entropy = self._forward(plan)
            if outputs < len(plan.tokens):
                hidden = hidden[transfer.upload(plan.outputs, backend.device)]
            logits = self.decoder.logits(hidden, self._logits[:outputs] if outputs <= len(self._logits) else None)
            columns = [backend.sample(logits, plan.draws)]
            self._last_tokens = columns[0][:, 0]

            rows, top = plan.draws.integers[:, 0], min(plan.top_logprobs, logits.shape[1])
            if entropy is not None:
                entropy = entropy.transpose(0, 1)[transfer.upload(plan.outputs, backend.device)]
                columns.append(entropy.double().mean((1, 2)).float()[transfer.upload(rows, backend.device), None])
            if top:
                best = logits.log_softmax(-1).topk(top)
                columns.append(torch.cat([best.indices.float(), best.values], 1)[transfer.upload(rows, backend.device)])
            return Flight(logits, entropy, transfer.download(torch.cat(columns, 1) if columns[1:] else columns[0]), top)

    def _forward(self, plan: Plan) -> tuple[Tensor, Tensor | None]:
        replay = self.graphs.prepare(plan)
        step = replay.step if replay else self.backend.prepare(plan, self.decoder.config)
        if len(unknown := np.flatnonzero(plan.tokens < 0)):
            drawn = self._last_tokens.clamp(min=0)  # A failed draw's row is thrown away.
            if np.array_equal(~plan.tokens, np.arange(len(drawn))):  # As in most steps, which saves three launches.
                step.tokens[: len(drawn)] = drawn
            else:
                rows, draws = transfer.upload(np.stack([unknown, ~plan.tokens[unknown]]), self.backend.device)
                step.tokens[rows] = drawn[draws].int()
        if replay:
            return replay.run()[: len(plan.tokens)], None
        entropy = torch.empty_like(step.tau) if plan.attention_top else None
        return self.decoder.forward(step, self._layer_caches, entropy), entropy


_MEMORY_ADVICE = "lower --kv-cache, use --dtype bfloat16 or a smaller model, or stop other programs on the device"


@contextlib.contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ThermoError(f"the GPU is out of memory; {_MEMORY_ADVICE}") from error


def _default_cache_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return usable_memory() // 2
    torch.cuda.empty_cache()
    return int(0.95 * torch.cuda.mem_get_info(device)[0]) - WORKING_BYTES
