"""The real runner and scheduler at a real model's shape, on torch's meta device, whose tensors have no values.

Reading a value there is an error, so a run that ends has never waited for the device.
"""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from thermo_engine.checkpoint import open_checkpoint
from thermo_engine.checkpoint.weights import Weights, tensor_shapes
from thermo_engine.engine.core import EngineCore, Inbox
from thermo_engine.engine.decoder import Decoder
from thermo_engine.engine.runner import Runner
from thermo_engine.engine.scheduler import Scheduler
from thermo_engine.engine.sequence import Request, SamplingParams, Sequence, TauMap, TauSchedule
from thermo_engine.kernels.gpu.backend import GRAPH_SIZES, TritonBackend

META = torch.device("meta")
# The prompt's length, the number of traces and their settings: long and short, one and many, and every feature.
SWEEPS = [
    (2500, 110, SamplingParams(0.95)),
    (1, 1, SamplingParams()),
    (333, 17, SamplingParams(0.8, 20, 0.1, 1.05, 0.5, measure=True, attention_top=32, top_logprobs=3)),
    (17001, 1024, SamplingParams(0.95)),
]


def dry_runner(model, dtype, capture, large_key_bias=True):
    config = replace(open_checkpoint(model, random_weights=True).config, layers=3)
    shapes = tensor_shapes(config)
    tensors = SimpleNamespace(
        dtype=dtype, tied=True, read=lambda name: torch.empty(shapes[name], dtype=dtype, device=META)
    )
    key_bias = torch.empty(config.kv_heads, config.head_dim, device=META) if large_key_bias else None
    backend = TritonBackend(META, dtype)
    backend.graph_sizes, backend.capture = GRAPH_SIZES, capture
    with mock.patch("thermo_engine.engine.decoder.large_key_bias", side_effect=[None, key_bias, None]):
        return Runner(Decoder(config, Weights(config, tensors), backend), 20 << 30)


def dry_sweeps(runner, sweeps=SWEEPS):
    """Returns the steps that drew tokens. Each of them must have asked for its results once."""
    config, steps, inbox = runner.decoder.config, [], Inbox()

    def launch(step):
        with mock.patch("thermo_engine.engine.runner.download") as download:
            runner.launch(step)
        assert download.call_count == bool(len(step.slots))
        steps.extend([step] * download.call_count)
        return lambda: 5 + step.slots[:, None].astype(np.float32)

    core = EngineCore(Scheduler(runner.slots, runner.pool, runner.costs, runner.backend.step_tokens), launch, True)
    for wanted, count, sampling in sweeps:
        length = min(wanted, config.max_positions - 4)
        request = Request(
            np.full(length, length, np.int32), TauSchedule.constant(length - 1), 4, sampling, caller=inbox
        )
        taus = [TauMap.filled(0.9 + index % 11 / 50, config.layers, config.heads) for index in range(count)]
        core.submit([Sequence(request, tau, index, 0.8) for index, tau in enumerate(taus)])
        core.run_once()
        while any(core.load()[:2]):
            core.run_once()
    while not inbox.empty():
        if isinstance(outputs := inbox.get(), BaseException):
            raise outputs
    return steps
