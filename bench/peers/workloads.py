"""What is measured, and the ratio that each workload aims for."""

from dataclasses import dataclass

from bench.peers.workers.protocol import TAU_GRID

SMOLLM, QWEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "qwen3-0.6b"
FASTEST = "the fastest peer"
START = "start"  # Not a Workload: the time from starting a process to its first token.
START_TARGET = ("transformers", 1.0)


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    model: str
    prompt_tokens: int
    traces: int
    new_tokens: int
    trial_tokens: int  # The length of the short trials that choose a peer's setting.
    targets: dict[str, float]
    same_job: bool = False

    @property
    def tokens(self) -> int:
        return self.traces * self.new_tokens

    @property
    def batch(self) -> int:
        """The traces that a peer runs at once."""
        return self.traces // len(TAU_GRID) if self.same_job else self.traces


# Those of one model are together, so that it is loaded once.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("W1", "the paper's sweep", SMOLLM, 128, 110, 128, 8, {FASTEST: 1.5, "vllm": 2}),
        Workload("W1-job", "the sweep, one τ at a time", SMOLLM, 128, 110, 128, 16, {FASTEST: 3}, same_job=True),
        Workload("W3", "a long shared prompt", SMOLLM, 2048, 110, 64, 2, {FASTEST: 2.5}),
        Workload("W4", "one trace", SMOLLM, 128, 1, 128, 32, {"llama.cpp": 1}),
        Workload("W5", "long traces", SMOLLM, 128, 22, 1024, 32, {FASTEST: 1.5}),
        Workload("W2", "Qwen3-0.6B's shape", QWEN, 128, 110, 32, 2, {FASTEST: 1.5, "vllm": 2}),
    )
}
