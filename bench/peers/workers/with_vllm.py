"""vLLM: one request for all the samples, with prefix caching on and no detokenizing."""

import importlib
import importlib.metadata
import itertools
import os
import time
from typing import Any

from bench.peers.workers.protocol import (
    TEMPERATURE,
    TOP_P,
    TOP_P_SHARE,
    Launch,
    Order,
    Outcome,
    Pace,
    run_one_tau,
    serve,
)

_BLOCK = 32  # The least that its CPU kernels allow.


class TauExtension:
    """vLLM mixes this into its worker, which lets τ change without loading the model again."""

    model_runner: Any

    def set_attention_tau(self, tau: float) -> None:
        for module in self.model_runner.get_model().modules():
            if hasattr(kernel := getattr(module, "impl", None), "scale"):
                module.impl.scale = vars(kernel).setdefault("scale_at_tau_1", module.impl.scale) / tau


class VllmWorker:
    def __init__(self, launch: Launch) -> None:
        os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
        options: dict[str, Any] = {}
        if launch.device == "cpu":
            options |= {"block_size": _BLOCK, "max_num_batched_tokens": 1024}
        else:
            options["kv_cache_memory_bytes"] = 4 << 30  # Other contestants are on the card too.
        self._vllm: Any = importlib.import_module("vllm")
        self._llm = self._vllm.LLM(
            launch.weights,
            dtype=launch.setting["dtype"],
            enforce_eager=launch.setting["compile"] == "off",
            skip_tokenizer_init=True,
            enable_prefix_caching=True,
            max_num_seqs=128,
            max_model_len=2304,
            generation_config="vllm",
            worker_extension_cls="bench.peers.workers.with_vllm.TauExtension",
            **options,
        )
        self.versions = {"vllm": self._vllm.__version__, "torch": importlib.metadata.version("torch")}
        self._serials = itertools.count(1 << 30)  # Clear of those that `LLM` gives its own requests.
        self._top_p_seconds = 0.0
        if launch.device == "cpu":
            self._time_top_p()

    def run(self, order: Order) -> Outcome:
        self._top_p_seconds = 0.0
        outcome = run_one_tau(self, order)
        if self._top_p_seconds:
            outcome.notes[TOP_P_SHARE] = self._top_p_seconds / outcome.seconds
        return outcome

    def set_tau(self, tau: float) -> None:
        self._llm.collective_rpc("set_attention_tau", args=(tau,))
        self._llm.reset_prefix_cache()

    def generate(self, prompt: list[int], traces: int, new_tokens: int, pace: Pace) -> list[int]:
        """The loop of `LLM.generate`, with a way out."""
        if len(prompt) % _BLOCK == 0:  # Each sample computes the prompt's last block again: this makes that one token.
            prompt = [*prompt, prompt[0]]
        engine, name = self._llm.llm_engine, str(next(self._serials))
        sampling = self._sampling(n=traces, max_tokens=new_tokens, temperature=TEMPERATURE, top_p=TOP_P)
        sampling.output_kind = self._vllm.sampling_params.RequestOutputKind.FINAL_ONLY
        engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
        lengths: list[int] = []
        while engine.has_unfinished_requests():
            lengths += [len(sample.token_ids) for output in engine.step() for sample in output.outputs]
            if pace.should_stop():
                engine.abort_request([name])
                break
        return lengths

    def top_logprob(self, prompt: list[int]) -> float:
        sampling = self._sampling(max_tokens=1, temperature=0, logprobs=1)
        output = self._llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)[0]
        return float(output.outputs[0].cumulative_logprob)

    def _time_top_p(self) -> None:
        """Without triton-cpu, which is not on PyPI, it sorts the vocabulary. The report shows what that costs it."""
        sampler: Any = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
        truncate = sampler.apply_top_k_top_p

        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            logits = truncate(*arguments)
            self._top_p_seconds += time.perf_counter() - began
            return logits

        sampler.apply_top_k_top_p = timed

    def _sampling(self, **options: float) -> Any:
        return self._vllm.SamplingParams(ignore_eos=True, detokenize=False, **options)


if __name__ == "__main__":
    serve(VllmWorker)
