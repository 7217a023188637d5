"""The real runner and scheduler at a real model's shape, on torch's meta device, whose tensors have no values.

Reading a value there is an error, so a run that ends has never waited for the device.
"""

from dataclasses import replace
from types import SimpleNamespace

import torch

from thermo_engine.checkpoint import open_checkpoint
from thermo_engine.checkpoint.weights import Weights, tensor_shapes
from thermo_engine.engine.decoder import Decoder
from thermo_engine.engine.request import Drawn, LiveTrace, Request, Sampling
from thermo_engine.engine.runner import Runner
from thermo_engine.engine.scheduler import Scheduler
from thermo_engine.engine.stepper import Stepper
from thermo_engine.engine.tau import TauMap
from thermo_engine.kernels.gpu.backend import GRAPH_SIZES, TritonBackend

META = torch.device("meta")


def dry_runner(model, dtype, capture):
    config = replace(open_checkpoint(model, random_weights=True).config, layers=3)
    shapes = tensor_shapes(config)
    tensors = SimpleNamespace(
        dtype=dtype, tied=True, read=lambda name: torch.empty(shapes[name], dtype=dtype, device=META)
    )
    backend = TritonBackend(META, dtype)
    backend.graph_sizes, backend.capture = GRAPH_SIZES, capture
    return Runner(Decoder(config, Weights(config, tensors), backend), 20 << 30)


def dry_sweeps(runner):
    """Long and short prompts, one trace and many, and every sampling feature. Returns the number of steps."""
    config, backend = runner.decoder.config, runner.backend
    scheduler = Scheduler(runner.pool, backend.step_tokens, backend.most_traces)

    flights = []

    def launch(plan):
        flights.append(runner.launch(plan))
        return SimpleNamespace(drawn=lambda: [Drawn(5 + draw) for draw in range(len(plan.draws.integers))])

    stepper = Stepper(scheduler, launch, lambda *_: None, overlap=True)
    everything = Sampling(0.8, 20, 0.1, 1.05, measure=True, top_logprobs=3)
    for length, count, sampling in [(2500, 110, Sampling(0.95)), (1, 1, Sampling()), (333, 7, everything)]:
        request = Request([length] * length, length - 1, 4, sampling)
        taus = [TauMap.filled(0.9 + index % 11 / 50, config.layers, config.heads) for index in range(count)]
        traces = [LiveTrace(request, tau, 0.8) for tau in taus]
        scheduler.add(traces)
        while not all(trace.finish_reason for trace in traces):
            stepper.step()
    return len(flights)
