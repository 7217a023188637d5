"""Turns `config.json` into a model's shape and switches, and refuses what the decoder cannot run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from thermo_engine.checkpoint.families import Family, families
from thermo_engine.checkpoint.fields import count, flag, one_line, positive
from thermo_engine.checkpoint.rope import Rope, parse_rope, unapplied_rope_keys
from thermo_engine.errors import InputError, doubt

# Keys that change the arithmetic in transformers or vLLM, for these families or for models that borrow their layout,
# and that the decoder does not have. Each is listed with the values at which it changes nothing.
_UNAPPLIED_KEYS: dict[str, tuple[object, ...]] = {
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (),
    "dual_chunk_attention_config": ({},),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": ([],),
    "norm_type": ("rms", "hf_rms"),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rotary_emb_base": (),
    "rotary_emb_fraction": (1,),
    "rotary_pct": (1,),
    "scale_depth": (),
    "scale_emb": (1,),
}


@dataclass(frozen=True)
class ModelConfig:
    """A model's shape, and the switches of the one decoder."""

    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int  # Rows of the embedding, which may be more than the tokenizer has tokens.
    max_positions: int
    norm_eps: float
    qk_norm: Literal["none", "before_rope", "after_rope"]
    rope: Rope
    tied: bool = False  # What the config claims. `Weights.head` has the last word.
    biases: frozenset[str] = frozenset()  # Among q, k, v, o, gate, up and down.
    qk_norm_tensors: tuple[str, ...] = ()  # The family's names for the query's norm and the key's.

    @property
    def layer_weights(self) -> int:
        """How many numbers the matrices of all the layers hold."""
        return self.layers * self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp)

    @property
    def weight_tokens(self) -> int:
        """How many tokens' keys and values are as large as the matrices that each step reads."""
        return (self.layer_weights + self.vocab * self.hidden) // (2 * self.layers * self.kv_heads * self.head_dim)


def parse_config(config: Mapping[str, Any], name: str) -> ModelConfig:
    """Reads the spellings of transformers 4 and 5. `name` is the checkpoint's, for messages."""
    try:
        _refuse_unsupported(config)
        family = _family(config)
        config = {**family.defaults, **{k: v for k, v in config.items() if v is not None}}
        parsed = _parse(config, family)
    except InputError as error:
        raise InputError(f"{name}, config.json: {error}") from None
    if keys := ", ".join(f"`{one_line(key)}`" for key in _unapplied_keys(config)):
        doubt(
            f"{name}, config.json: thermo-engine does not apply {keys}, so its results may differ from other engines'"
        )
    return parsed


def _unapplied_keys(config: Mapping[str, Any]) -> list[str]:
    keys = [key for key, neutral in _UNAPPLIED_KEYS.items() if key in config and config[key] not in neutral]
    if config.get("sliding_window") and "use_sliding_window" not in config:  # With no switch, vLLM takes it as on.
        keys.append("sliding_window")
    return keys + unapplied_rope_keys(config)


def _family(config: Mapping[str, Any]) -> Family:
    for family in families():
        if family.model_type == config.get("model_type"):
            return family
    supported = ", ".join(family.model_type for family in families())
    raise InputError(f"model type '{one_line(config.get('model_type'))}' is not supported; use one of {supported}.")


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    if any(config.get(key) for key in ("quantization_config", "quantization", "compression_config")):
        raise InputError("quantised checkpoints are not supported; use the original 16-bit or 32-bit checkpoint.")
    if any(config.get(key) not in (None, 0, 1) for key in ("num_experts", "num_local_experts", "n_routed_experts")):
        raise InputError("mixture-of-experts (MoE) checkpoints are not supported; use a dense model.")
    if (activation := config.get("hidden_act") or "silu") not in ("silu", "swish"):
        raise InputError(f"the activation '{one_line(activation)}' is not supported; use a model with silu.")
    # Real files carry a window size and a sharing factor that are switched off, so only the switches count.
    kinds = config.get("layer_types") or []
    if flag(config, "use_sliding_window") or not isinstance(kinds, list) or any(k != "full_attention" for k in kinds):
        raise InputError("sliding-window attention is not supported; use a model with full attention in every layer.")
    if not flag(config, "is_causal", True):
        raise InputError("attention in both directions (`is_causal` off) is not supported; use a generative model.")
    if flag(config, "use_cla"):
        raise InputError("cross-layer attention (CLA) is not supported; use a model with `use_cla` off.")
    if flag(config, "rope_interleaved") or flag(config, "use_mrope") or not flag(config, "use_rotary_pos_emb", True):
        raise InputError("interleaved, multimodal or absent RoPE is not supported; use another checkpoint.")


def _parse(config: Mapping[str, Any], family: Family) -> ModelConfig:
    hidden, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    kv_heads = count(config, "num_key_value_heads", heads)
    head_dim_key = next((key for key in family.head_dim_keys if key in config), "head_dim")
    head_dim = count(config, head_dim_key, hidden // heads, limit=4096)
    if heads % kv_heads:
        raise InputError(f"{heads} heads cannot share {kv_heads} KV heads evenly; correct `num_key_value_heads`.")
    if head_dim % 2 or head_dim < 4:
        raise InputError(f"`head_dim` is {head_dim}; RoPE needs an even number, 4 or more.")
    rope, max_positions = parse_rope(config, head_dim, allow_alpha=family.rope_alpha)
    norm = family.qk_norm
    return ModelConfig(
        family=family.name,
        layers=count(config, "num_hidden_layers", limit=4096),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp=count(config, "intermediate_size"),
        vocab=count(config, "vocab_size"),
        max_positions=max_positions,
        norm_eps=positive(config, "rms_norm_eps"),
        qk_norm=norm.order if norm and (norm.switch is None or flag(config, norm.switch, True)) else "none",
        rope=rope,
        tied=flag(config, "tie_word_embeddings"),
        biases=frozenset(
            name for key, names in family.biases.items() if key == "always" or flag(config, key) for name in names
        ),
        qk_norm_tensors=tuple(norm.tensors) if norm else (),
    )
