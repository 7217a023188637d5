"""Turns a config's RoPE settings into inverse frequencies.

An error in a frequency is multiplied by the position, so each step rounds to float32 where transformers does.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thermo_engine.checkpoint.fields import count, flag, one_line, positive, section
from thermo_engine.errors import InputError

Floats = NDArray[np.floating[Any]]

# For each kind, the keys that are applied here or that neither transformers nor vLLM gives any effect.
_COMMON_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "factor",
    "partial_rotary_factor",
    "original_max_position_embeddings",
}
_YARN_KEYS = {"beta_fast", "beta_slow", "mscale", "mscale_all_dim"}
_VLLM_YARN_SCALE_KEYS = {"attn_factor", "apply_yarn_scaling"}
_KEYS_BY_KIND = {
    "dynamic": {"alpha", *_YARN_KEYS},
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {"attention_factor", "extrapolation_factor", "truncate", "finetuned", *_YARN_KEYS},
}


@dataclass(frozen=True)
class Rope:
    """Element i turns with element i + head_dim/2, by the angle position × inverse_frequencies[i]."""

    inverse_frequencies: tuple[float, ...]
    attention_factor: float = 1.0  # Multiplies cos and sin.


def parse_rope(config: Mapping[str, Any], head_dim: int, *, allow_alpha: bool) -> tuple[Rope, int]:
    """The rotation, and the number of positions it is meant for."""
    saved = section(config, "rope_parameters")
    kind, settings = _kind_and_settings(config)
    # A `rope_scaling` added by hand to a version-5 file must not lose the theta saved in `rope_parameters`.
    theta = positive(settings, "rope_theta", positive(config, "rope_theta", positive(saved, "rope_theta", 1e4)))
    positions = count(config, "max_position_embeddings", limit=2**31 - 1)
    trained = count(settings, "original_max_position_embeddings", positions, limit=2**31 - 1)
    trained = count(config, "original_max_position_embeddings", trained, limit=2**31 - 1)
    if theta <= 1:
        raise InputError(f"`rope_theta` is {theta}; set it to a number above 1.")
    if positive(settings, "partial_rotary_factor", positive(config, "partial_rotary_factor", 1)) != 1:
        raise InputError("RoPE on part of a head (`partial_rotary_factor`) is not supported; use another checkpoint.")

    frequencies: Floats
    attention_factor = 1.0
    if kind == "default":
        frequencies = 1 / _powers(theta, head_dim)
    elif kind == "linear":
        frequencies = 1 / _powers(theta, head_dim) / positive(settings, "factor")
    elif kind == "dynamic" and allow_alpha and settings.get("alpha"):
        # Despite its name this is one fixed, larger base.
        frequencies = 1 / _powers(theta * positive(settings, "alpha") ** (head_dim / (head_dim - 2)), head_dim)
    elif kind == "llama3":
        frequencies = _llama3(settings, 1 / _powers(theta, head_dim), trained)
    elif kind == "yarn":
        factor = positive(settings, "factor", positions / trained)
        frequencies = _yarn(settings, theta, head_dim, factor, trained)
        attention_factor = positive(settings, "attention_factor", _yarn_attention_factor(settings, factor))
        positions = max(positions, int(trained * factor))
    else:
        raise InputError(
            f"RoPE of kind '{one_line(kind)}' is not supported; use default, linear, yarn, llama3, "
            "or Hunyuan's dynamic with `alpha`."
        )
    return Rope(tuple(frequencies.tolist()), attention_factor), positions


def unapplied_rope_keys(config: Mapping[str, Any]) -> list[str]:
    """The keys among the RoPE settings that `parse_rope` passes over, and that another engine might not."""
    kind, settings = _kind_and_settings(config)
    known = _COMMON_KEYS | _KEYS_BY_KIND.get(kind, set())
    if kind == "yarn" and settings.get("attention_factor") is None:  # That key states the whole factor, so it wins.
        known |= _VLLM_YARN_SCALE_KEYS
    return [key for key, value in settings.items() if key not in known and value is not None]


def _kind_and_settings(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    settings = section(config, "rope_scaling") or section(config, "rope_parameters")
    return str(settings.get("rope_type") or settings.get("type") or "default"), settings


def _powers(theta: float, head_dim: int) -> Floats:
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    # The power itself is taken in float64, so that the result does not depend on this CPU's float32 routine.
    return (float(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)


def _llama3(settings: Mapping[str, Any], plain: Floats, trained: int) -> Floats:
    factor, low, high = (positive(settings, key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    if high <= low:
        raise InputError("`high_freq_factor` is not above `low_freq_factor`; correct the RoPE settings.")
    turns = 1 / (1 / plain * (2 * math.pi)) * trained
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray((1 - kept) * plain / factor + kept * plain, dtype=np.float32)


def _yarn(settings: Mapping[str, Any], theta: float, head_dim: int, factor: float, trained: int) -> Floats:
    def pair_that_turns(key: str, default: float) -> float:
        turns = positive(settings, key) if settings.get(key) else default
        return head_dim * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(theta))

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if flag(settings, "truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    kept = 1 - np.clip((np.arange(head_dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    kept *= 0 if settings.get("extrapolation_factor") == 0 else positive(settings, "extrapolation_factor", 1)
    powers = _powers(theta, head_dim)
    return np.asarray(1 / (factor * powers) * (1 - kept) + 1 / powers * kept, dtype=np.float32)


def _yarn_attention_factor(settings: Mapping[str, Any], factor: float) -> float:
    """`attn_factor` and `apply_yarn_scaling` mean what they do in vLLM 0.26. transformers reads neither."""
    growth = 0.1 * math.log(max(factor, 1)) if flag(settings, "apply_yarn_scaling", True) else 0
    scale = 1 + growth
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        scale = (1 + growth * positive(settings, "mscale")) / (1 + growth * positive(settings, "mscale_all_dim"))
    return scale * positive(settings, "attn_factor", 1)
