"""What is measured, and the ratio that each workload aims for."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from bench.peers.workers.protocol import DECODE_SLACK, TAU_GRID, Order, Replies

SMOLLM, QWEN, GPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "qwen3-0.6b", "qwen3-1.7b"
FASTEST = "the fastest peer"
START = "start"  # Not a Workload: the time from starting a process to its first token.
START_TARGET = ("transformers", 1.0)
_ORDINARY_TOKENS = range(100, 10_000)

# Commands and reports use the names. A results file is keyed by the short labels, which the commands take as aliases.
NAMES = {
    "W1": "sweep",
    "W1-job": "sweep-by-tau",
    "W2": "large-vocabulary",
    "W3": "long-prompt",
    "W4": "one-trace",
    "W5": "long-traces",
    "L1": "recorded-siblings",
    "L2": "long-context",
    "G1": "gpu-sweep",
    "G1-1100": "gpu-sweep-1100",
    "G2": "gpu-long-traces",
    "G2-auto": "gpu-long-traces-drafted",
    "G3": "gpu-one-trace",
    "G4": "gpu-sweep-by-tau",
}


def name_of(label: str) -> str:
    return NAMES.get(label, label)


def label_of(name_or_label: str) -> str:
    return next((label for label, name in NAMES.items() if name == name_or_label), name_or_label)


# A sweep samples one prompt many times. Decode gives each trace its own prompt, and leaves the prefill off the clock.
# A replay makes traces as long as recorded ones.
Kind = Literal["sweep", "decode", "replay"]


@dataclass(frozen=True)
class Workload:
    """One job that every engine is timed on. The results file stores these fields."""

    name: str  # Its short label.
    title: str
    model: str
    prompt_tokens: int
    traces: int  # Of all its prompts together.
    new_tokens: int  # In a replay, the length at which the recorded traces are cut.
    trial_tokens: int  # The length of the short trials that choose a peer's setting.
    targets: dict[str, float]
    same_job: bool = False
    kind: Kind = "sweep"
    prompts: int = 1
    speculate: str = "auto"  # thermo-engine's option.
    peers_from: str | None = None  # Another workload that is the same for the peers, so that they run it only once.
    recorded_tokens: int | None = None  # In a replay, once its traces have been read.

    @property
    def tokens(self) -> int:
        return self.recorded_tokens or self.traces * self.new_tokens

    @property
    def batch(self) -> int:
        """The traces that a peer runs at once."""
        return self.traces // len(TAU_GRID) if self.same_job else self.traces

    @property
    def context(self) -> int:
        """The most positions that one trace needs. vLLM's worker may add a token to the prompt."""
        return self.prompt_tokens + 1 + self.new_tokens + (DECODE_SLACK if self.kind == "decode" else 0)

    def order(self, replies: Replies | None = None) -> Order:
        """Its prompts have never been seen before, so no prefix cache is warm. Only a replay uses `replies`."""
        order = Order(
            [random.choices(_ORDINARY_TOKENS, k=self.prompt_tokens) for _ in range(self.prompts)],
            self.traces,
            self.new_tokens,
            self.same_job,
            decode_only=self.kind == "decode",
            speculate=self.speculate,
        )
        if self.kind != "replay":
            return order
        assert replies
        return replace(order, replies=[[reply[: self.new_tokens] for reply in siblings] for siblings in replies])


_L2 = Workload("L2", "long prompts, decode only", SMOLLM, 4096, 8, 256, 16, {FASTEST: 2})
_G2 = Workload("G2", "long traces", GPU_MODEL, 128, 64, 8192, 2, {"vllm": 1}, kind="replay", prompts=4, speculate="off")

# Those of one model are together, so that it is loaded once.
CPU_WORKLOADS = (
    Workload("W1", "the paper's sweep", SMOLLM, 128, 110, 128, 8, {FASTEST: 1.5, "vllm": 2}),
    Workload("W1-job", "the sweep, one τ at a time", SMOLLM, 128, 110, 128, 16, {FASTEST: 3}, same_job=True),
    Workload("W3", "a long shared prompt", SMOLLM, 2048, 110, 64, 2, {FASTEST: 2.5}),
    Workload("W4", "one trace", SMOLLM, 128, 1, 128, 32, {"llama.cpp": 1}),
    Workload("W5", "long traces", SMOLLM, 128, 22, 1024, 32, {FASTEST: 1.5}),
    replace(_L2, kind="decode", prompts=_L2.traces, speculate="off"),
    Workload("W2", "Qwen3-0.6B's shape", QWEN, 128, 110, 32, 2, {FASTEST: 1.5, "vllm": 2}),
)
# The short ones come first, so that they are saved even if the time runs out.
GPU_WORKLOADS = (
    Workload("G1", "the paper's sweep", GPU_MODEL, 128, 110, 128, 8, {"vllm": 1.5}),
    Workload("G1-1100", "ten times the sweep", GPU_MODEL, 128, 1100, 128, 8, {"vllm": 1.5}),
    Workload("G3", "one trace", GPU_MODEL, 128, 1, 512, 32, {"vllm": 1}),
    Workload("G4", "the sweep, one τ at a time", GPU_MODEL, 128, 110, 512, 16, {"vllm": 5}, same_job=True),
    _G2,
    replace(_G2, name="G2-auto", title="with speculation", targets={"vllm": 1.8}, speculate="auto", peers_from="G2"),
)
WORKLOADS = {workload.name: workload for workload in (*CPU_WORKLOADS, *GPU_WORKLOADS)}
