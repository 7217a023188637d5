"""A τ map for each query head, softening only that one: `python per_head_tau.py [MODEL]`."""

import sys

import numpy as np

from thermo_engine import Engine

PROMPT = "The capital of France is"

with Engine(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    # A map is [layers, query heads], and a size of 1 stands for all. So map h gives head h of every layer τ = 2.
    maps = (1 + np.eye(engine.heads))[:, None, :]
    # A sweep of maps runs as one batch. Greedy decoding leaves τ as the only difference between the traces.
    result = engine.generate(PROMPT, raw=True, tau=maps, tau_from="prompt", temperature=0, max_tokens=12, vote="none")
    plain = engine.logits(result.prompt_token_ids)[-1].log_softmax(-1)
    for head, trace in enumerate(result.traces):
        softened = engine.logits(result.prompt_token_ids, tau=maps[head])[-1].log_softmax(-1)
        divergence = (plain.exp() * (plain - softened)).sum()
        print(f"head {head}: KL {divergence:.4f} {trace.text!r}")
