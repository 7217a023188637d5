"""Draws the README's picture of what τ does, as tau.png: `python plot_tau.py [MODEL]`. It needs matplotlib."""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure

from thermo_engine import Engine

PROMPT = "The capital of Australia is"
TAUS = np.linspace(0.6, 1.6, 21)
SCORES = np.array([0.3, 1.4, 0.0, 2.4, 0.8])  # Made-up values of q·k/√d, one for each word of the prompt.
model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"

with Engine(model) as engine:
    tokens = engine.tokenize(PROMPT, raw=True)
    chances = torch.stack([engine.logits(tokens, tau=tau)[-1].softmax(-1) for tau in TAUS])
    likeliest = {engine.detokenize([token]).strip(): token for token in chances.mean(0).topk(4).indices.tolist()}

figure = Figure(figsize=(9, 3.2), layout="constrained")
left, right = figure.subplots(1, 2)
for shift, tau, colour in (-1, 0.6, "#2c6fbb"), (0, 1, "#a0a0a0"), (1, 1.6, "#d9622b"):
    weights = np.exp(SCORES / tau) / np.exp(SCORES / tau).sum()
    left.bar(np.arange(len(SCORES)) + 0.27 * shift, weights, 0.27, color=colour, label=f"τ = {tau}")
left.set_xticks(range(len(SCORES)), PROMPT.split())
left.set(title="τ sharpens or softens attention (schematic)", ylabel="Attention weight")

right.axvspan(0.9, 1.1, color="#eeeeee", label="default sweep")
for (word, token), colour in zip(likeliest.items(), ["#1b7f5c", "#7b4fa3", "#b8860b", "#444444"], strict=False):
    right.plot(TAUS, chances[:, token], color=colour, label=f"“{word}”")
right.set(title="So the next token changes (measured)", xlabel="τ", ylabel="Probability", ylim=0)
for axes in left, right:
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig("tau.png", dpi=100)
print("Wrote tau.png")
