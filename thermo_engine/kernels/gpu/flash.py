"""The Triton back end with flash-attn's paged kernels for attention: a second opinion, and a baseline.

flash-attn 2.8 takes one scalar scale, 16-bit inputs of one dtype, head sizes that are multiples of 8, and pages of a
multiple of 256 tokens as [pages, tokens, KV heads, size], with any strides but the last. It reads the longest
sequence's length on the host, so this back end has no graphs.
"""

from dataclasses import dataclass

import numpy as np
import torch
from flash_attn import flash_attn_varlen_func
from torch import Tensor

from thermo_engine.checkpoint import ModelConfig
from thermo_engine.errors import InputError
from thermo_engine.kernels.gpu.attention import LayerAttention
from thermo_engine.kernels.gpu.backend import GpuStep, TritonBackend
from thermo_engine.kernels.reference import row_taus
from thermo_engine.kernels.state import DeviceState
from thermo_engine.kernels.step import Rows
from thermo_engine.kernels.transfer import upload


@dataclass(frozen=True)
class FlashStep(GpuStep):
    query_starts: Tensor  # [sequences + 1]
    key_starts: Tensor
    block_table: Tensor  # [sequences, most pages]
    max_queries: int
    max_keys: int


class FlashBackend(TritonBackend):
    name = "flash"
    page_size = 256

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if dtype == torch.float32:
            raise InputError("--backend flash has no float32 kernels; use --dtype bfloat16")
        super().__init__(device, dtype)
        self.graph_sizes = ()
        self._q_dtype = torch.float32  # So that q is rounded once, after τ.

    def accept(self, config: ModelConfig) -> None:
        if config.head_dim % 8 or config.head_dim > 256:
            raise InputError(
                f"--backend flash takes head sizes that are multiples of 8 up to 256, not {config.head_dim}"
            )

    def prepare(self, rows: Rows, state: DeviceState) -> FlashStep:
        last = np.flatnonzero(np.diff(rows.slots, append=-1))  # Each slot's last row.
        queries, keys = np.diff(last, prepend=-1), rows.positions[last] + 1
        query_starts, key_starts = (np.cumsum([0, *counts], dtype=np.int32) for counts in (queries, keys))
        return FlashStep(
            **vars(super().prepare(rows, state)),
            query_starts=upload(query_starts, self.device),
            key_starts=upload(key_starts, self.device),
            block_table=upload(state.host.tables[rows.slots[last], : -(-keys.max() // self.page_size)], self.device),
            max_queries=int(queries.max()),
            max_keys=int(keys.max()),
        )

    def _attend(self, layer: LayerAttention, step: GpuStep) -> Tensor:
        assert isinstance(step, FlashStep)
        if layer.key_bias is not None:
            return super()._attend(layer, step)
        q, tau, cache = layer.q, layer.tau, layer.cache
        q, (k, v) = (q / row_taus(tau, step)[:, :, None]).to(cache.dtype), cache.transpose(2, 3).unbind(1)
        lengths = step.query_starts, step.key_starts, step.max_queries, step.max_keys
        # Its causal mask lines the last query up with the last key, which is what a chunk of a prefill needs.
        out: Tensor = flash_attn_varlen_func(q, k, v, *lengths, causal=True, block_table=step.block_table)
        return out.to(self.dtype)
