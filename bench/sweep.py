"""The paper's sweep on the CPU, beside transformers: `python -m bench.sweep`. Run it on an otherwise idle machine.

Both sample 110 traces of one prompt at temperature 0.8 and top-p 0.95, and ignore the end token. The engine runs 11 τ.
transformers runs τ = 1 as one batch, which is its best case: it prefills once, in whichever dtype is faster here.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from thermo_engine import Engine
from thermo_engine.kernels.machine import cpu_name, usable_cores

TAUS, SAMPLES = 11, 10
WARM_UP_TOKENS = 8

Run = Callable[[list[int], int], int]  # From a prompt and a length to the number of tokens generated.


def run_engine(engine: Engine, prompt: list[int], new_tokens: int, **more: Any) -> int:
    options = {"tau": "0.9:1.1:0.02", "n": SAMPLES, "temperature": 0.8, "top_p": 0.95, "vote": "none", "seed": 0}
    return engine.generate(prompt, max_tokens=new_tokens, ignore_eos=True, **options | more).usage.generated_tokens


@torch.inference_mode()
def run_transformers(model: Any, prompt: list[int], new_tokens: int) -> int:
    ids = torch.tensor([prompt], device=model.device)
    cache = model(ids[:, :-1], logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(TAUS * SAMPLES)
    ids = ids.repeat(TAUS * SAMPLES, 1)
    options = {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "top_k": 0, "eos_token_id": None}
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=new_tokens, **options
    )
    return int(out.cpu().numel() - ids.numel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    draw = random.Random(0)

    def speed(run: Run, new_tokens: int) -> float:
        prompt = [draw.randrange(100, 10_000) for _ in range(args.prompt_tokens)]  # New, so that no cache is warm.
        began = time.perf_counter()
        return run(prompt, new_tokens) / (time.perf_counter() - began)

    peers: dict[str, Run] = {
        dtype: partial(run_transformers, transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype))
        for dtype in ("float32", "bfloat16")
    }
    trials = {dtype: max(speed(run, WARM_UP_TOKENS) for _ in range(2)) for dtype, run in peers.items()}
    fastest = max(trials, key=lambda dtype: trials[dtype])
    with Engine(args.model, device="cpu", threads=args.threads) as engine:
        runs: dict[str, Run] = {"thermo-engine": partial(run_engine, engine), "transformers": peers[fastest]}
        speed(runs["thermo-engine"], WARM_UP_TOKENS)
        rounds = [{name: speed(run, args.new_tokens) for name, run in runs.items()} for _ in range(args.repeats)]

    speeds = {name: sorted(round(each[name], 1) for each in rounds) for name in runs}
    report = {
        "cpu": cpu_name(),
        **vars(args),
        "engine": repr(engine),
        "peer": f"transformers {transformers.__version__}, torch {torch.__version__}, {fastest}",
        "peer_trials": {dtype: round(trial, 1) for dtype, trial in trials.items()},
        "tokens_per_second": speeds,
        "ratio": round(statistics.median(speeds["thermo-engine"]) / statistics.median(speeds["transformers"]), 2),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
