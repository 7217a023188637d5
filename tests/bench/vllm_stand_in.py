"""Plays vLLM on a GPU for the real worker. As in vLLM, a full CUDA graph keeps the scale that it was captured at.

FORCED_GRAPH_MODE overrules the mode that it is asked for.
"""

import enum
import os
import pkgutil
import runpy
import sys
from types import SimpleNamespace as Bag

from tests.bench.stand_in import take_the_gpu

TOKEN_BYTES = 112 << 10
counter = Bag(num_cudagraph_captured=0)


class LLM:
    """The calls that the worker makes, on an engine that gives every request one token a step."""

    def __init__(self, weights, *, worker_extension_cls, kv_cache_memory_bytes, max_model_len, **options):
        take_the_gpu(weights, "vllm", kv_cache_memory_bytes)
        asked = options.get("compilation_config", {}).get("cudagraph_mode", "FULL_AND_PIECEWISE")
        self.mode = os.environ.get("FORCED_GRAPH_MODE", asked)
        counter.num_cudagraph_captured = 0 if self.mode == "NONE" else 51
        self.impl = Bag(scale=0.125, vllm_flash_attn_version=3)
        layer = Bag(impl=self.impl, attn_backend=Bag(get_name=lambda: "FLASH_ATTN"))
        self.worker = pkgutil.resolve_name(worker_extension_cls)()
        self.worker.model_runner = Bag(
            get_model=lambda: Bag(modules=lambda: [Bag(), layer]),
            sampler=Bag(use_flashinfer=False),
            kv_cache_config=Bag(num_blocks=kv_cache_memory_bytes // (16 * TOKEN_BYTES)),
        )
        self.worker.vllm_config = Bag(
            compilation_config=Bag(cudagraph_mode=Bag(name=self.mode)), cache_config=Bag(block_size=16)
        )
        self.llm_engine, self.max_model_len, self.requests = self, max_model_len, {}

    def collective_rpc(self, method, args=()):
        return [getattr(self.worker, method)(*args)]

    def reset_prefix_cache(self):
        assert not self.requests

    def generate(self, prompt, sampling, use_tqdm):
        prefill = self.impl.scale * (len(prompt["prompt_token_ids"]) - 1)
        decode = (0.125 if "FULL" in self.mode else self.impl.scale) * (sampling.max_tokens - 1)
        return [Bag(outputs=[Bag(cumulative_logprob=-1 - prefill - decode)])]

    def add_request(self, name, prompt, sampling):
        assert len(prompt["prompt_token_ids"]) + sampling.max_tokens <= self.max_model_len
        self.requests[name] = Bag(left=sampling.max_tokens, sampling=sampling)

    def has_unfinished_requests(self):
        return bool(self.requests)

    def step(self):
        outputs = []
        for name, request in list(self.requests.items()):
            request.left -= 1
            if not request.left:
                samples = [Bag(token_ids=range(request.sampling.max_tokens))] * self.requests.pop(name).sampling.n
                outputs.append(Bag(request_id=name, outputs=samples))
        return outputs


if __name__ == "__main__":  # It is called as a Python is: with `-m MODULE` and that module's arguments.
    kinds = Bag(RequestOutputKind=enum.Enum("RequestOutputKind", "DELTA FINAL_ONLY"))
    sys.modules["vllm"] = Bag(LLM=LLM, SamplingParams=Bag, sampling_params=kinds, __version__="stand-in")
    sys.modules["vllm.compilation.counter"] = Bag(compilation_counter=counter)
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__")
