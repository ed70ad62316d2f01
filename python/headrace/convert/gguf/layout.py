"""From config.json to the settings and the tensors that llama.cpp expects."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from headrace.convert.merging import own_precision
from headrace.errors import InputError
from headrace.files import read_object
from headrace.hub import ModelSource

CONVERTER = (
    "Try llama.cpp's converter, convert_hf_to_gguf.py, on the model's folder. "
    "For an adapter, `headrace merge` makes one."
)

# llama.cpp's name for each family, and Transformers' defaults for what a config leaves out.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "mistral": ("llama", {"num_key_value_heads": 8, "sliding_window": 4096}),
    "mixtral": (
        "llama",
        {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 32, "sliding_window": 4096}),
    "qwen3": ("qwen3", {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128}),
    "qwen3_moe": (
        "qwen3moe",
        {"num_key_value_heads": 4, "sliding_window": 4096, "moe_intermediate_size": 768}
        | {"num_experts": 128, "num_experts_per_tok": 8},
    ),
}
# The kinds that the file can state. Only llama takes a divisor for each frequency too.
_ROPES = ("default", "linear", "yarn")
# What llama.cpp assumes of YaRN, whatever the file says.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": 0}
_MLP = ("gate", "up", "down")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    sources: tuple[str, ...]  # One, or the experts to stack, or none if it has `values`.
    head_rows: int = 0  # If set, each head's two halves are interleaved.
    values: bytes = b""


def check_family(path: Path) -> None:
    config = read_object(path)
    if str(family := config.get("model_type")) not in _FAMILIES:
        raise InputError(
            f"{path}: --gguf does not write the model_type {family}\n"
            f"  It writes {', '.join(_FAMILIES)}.\n  {CONVERTER}"
        )
    if config.get("quantization_config") or config.get("headrace_weights"):
        raise InputError(
            f"{path}: this model is quantised, and --gguf reads only bf16, fp16 and fp32 weights\n"
            "  Give the model that it was made from, with --gguf-type q8_0 for 8 bits."
        )


def _stated(values: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (values or {}).items() if value is not None}


class Layout:
    """The engine has checked the config. This refuses what llama.cpp would compute otherwise."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        stated = read_object(source.config)
        self._family = stated["model_type"]
        self.architecture, defaults = _FAMILIES[self._family]
        config = self._config = defaults | _stated(stated)
        # These two mean something else as null than when left out.
        nullable = defaults | stated
        self._heads = int(config["num_attention_heads"])
        self._kv_heads = int(nullable.get("num_key_value_heads") or self._heads)
        self._window = int(nullable.get("sliding_window") or 0) if self._has_window() else 0
        self._hidden = int(config["hidden_size"])
        self._head_dim = int(config.get("head_dim", self._hidden // self._heads))
        experts = config.get("num_local_experts", config.get("num_experts", 0))
        self._experts = int(experts) if "num_experts" in defaults else 0
        self._rope = _stated(config.get("rope_scaling")) or _stated(config.get("rope_parameters"))
        self._rope_type = self._rope.get("rope_type", self._rope.get("type", "default"))
        self._theta = self._rope.get("rope_theta", config.get("rope_theta", 1e4))
        self._positions = config.get("max_position_embeddings", source.shape.max_positions)
        key = "original_max_position_embeddings"
        self._trained_positions = int(config.get(key, self._rope.get(key, self._positions)))
        self.is_tied = bool(config.get("tie_word_embeddings"))
        self.is_fp16 = own_precision(source) == "fp16"
        self._check()
        self.tensors = list(self._tensors())

    def _has_window(self) -> bool:
        config = self._config
        if self.architecture == "llama":
            return bool(self._family != "llama")
        later = config["num_hidden_layers"] > config.get("max_window_layers", 28)
        some = "sliding_attention" in config["layer_types"] if "layer_types" in config else later
        return bool(config.get("use_sliding_window") and (some or self._family == "qwen3_moe"))

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(
            f"{self._source.config}: --gguf cannot write a {self._family} model with {what}"
        )

    def _check(self) -> None:
        config = self._config
        if self._family == "qwen2" and self._heads * self._head_dim != self._hidden:
            self._refuse("a head_dim other than hidden_size / num_attention_heads")
        if self._family.startswith("qwen3") and config.get("attention_bias"):
            self._refuse("attention_bias")
        if self._family == "qwen3_moe":
            if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
                self._refuse("layers that have no experts")
            if not config.get("norm_topk_prob"):
                self._refuse("norm_topk_prob false")
        if self._rope_type not in _ROPES + ("llama3",) * (self.architecture == "llama"):
            self._refuse(f"{self._rope_type} rope scaling")
        for key, usual in _YARN.items():
            if self._rope_type == "yarn" and self._rope.get(key, usual) != usual:
                self._refuse(f"YaRN's {key} {self._rope[key]}")

    def describe(self, writer: GGUFWriter, warnings: list[str]) -> None:
        config, context = self._config, self._source.shape.max_positions
        if 0 < self._window < context:
            context = self._window
            warnings.append(
                "llama.cpp has no sliding window for this family, so the file's context is the "
                f"window: {context:,} tokens"
            )
        writer.add_context_length(context)
        writer.add_vocab_size(self._source.shape.vocabulary)
        writer.add_block_count(int(config["num_hidden_layers"]))
        writer.add_embedding_length(self._hidden)
        writer.add_feed_forward_length(int(config["intermediate_size"]))
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_dim)
        writer.add_value_length(self._head_dim)
        writer.add_rope_dimension_count(self._head_dim)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        writer.add_rope_freq_base(self._theta)
        if self._rope_type in ("linear", "yarn"):
            stretch = self._rope.get("factor", self._positions / self._trained_positions)
            writer.add_rope_scaling_type(RopeScalingType(self._rope_type))
            writer.add_rope_scaling_factor(stretch)
            writer.add_rope_scaling_orig_ctx_len(self._trained_positions)
        if self._experts:
            writer.add_expert_count(self._experts)
            writer.add_expert_used_count(int(config["num_experts_per_tok"]))
        if self._family == "qwen3_moe":
            writer.add_expert_feed_forward_length(int(config["moe_intermediate_size"]))

    def _llama3_divisors(self) -> bytes:
        """By which llama.cpp divides each frequency."""
        low, high = self._rope["low_freq_factor"], self._rope["high_freq_factor"]
        frequencies = float(self._theta) ** -(np.arange(0, self._head_dim, 2) / self._head_dim)
        turns = self._trained_positions * frequencies / math.tau
        share = np.clip((high - turns) / (high - low), 0, 1)
        return bytes((1 / (1 - share + share / self._rope["factor"])).astype("<f4"))

    def _tensors(self) -> Iterator[Tensor]:
        table = (self._source.shape.vocabulary, self._hidden)
        if self._rope_type == "llama3":
            yield Tensor(
                "rope_freqs.weight", (self._head_dim // 2,), (), 0, self._llama3_divisors()
            )
        yield Tensor("token_embd.weight", table, ("model.embed_tokens.weight",))
        for layer in range(int(self._config["num_hidden_layers"])):
            for name, modules, shape, has_bias in self._modules():
                # llama's rope turns neighbours, and that of Transformers a head's two halves.
                turned = self.architecture == "llama" and name in ("attn_q", "attn_k")
                for kind, sizes in (("weight", shape), ("bias", shape[:1]))[: 1 + has_bias]:
                    sources = tuple(f"model.layers.{layer}.{module}.{kind}" for module in modules)
                    own = f"blk.{layer}.{name}.{kind}"
                    yield Tensor(own, sizes, sources, self._head_dim * turned)
        yield Tensor("output_norm.weight", (self._hidden,), ("model.norm.weight",))
        if not self.is_tied:
            yield Tensor("output.weight", table, ("lm_head.weight",))

    def _modules(self) -> Iterator[tuple[str, list[str], tuple[int, ...], bool]]:
        """Of a layer: llama.cpp's name, those in Transformers, the shape, and if it has a bias."""
        config, hidden, is_llama = self._config, self._hidden, self._family == "llama"
        bias = is_llama and bool(config.get("attention_bias"))
        yield "attn_norm", ["input_layernorm"], (hidden,), False
        for part, heads in (("q", self._heads), ("k", self._kv_heads), ("v", self._kv_heads)):
            shape = (heads * self._head_dim, hidden)
            yield f"attn_{part}", [f"self_attn.{part}_proj"], shape, bias or self._family == "qwen2"
            if self._family.startswith("qwen3") and part != "v":
                yield f"attn_{part}_norm", [f"self_attn.{part}_norm"], (self._head_dim,), False
        yield "attn_output", ["self_attn.o_proj"], (hidden, self._heads * self._head_dim), bias
        yield "ffn_norm", ["post_attention_layernorm"], (hidden,), False

        block, names = "mlp", [f"{part}_proj" for part in _MLP]
        inner = int(
            config["moe_intermediate_size" if self._family == "qwen3_moe" else "intermediate_size"]
        )
        if self._family == "mixtral":
            block, names = "block_sparse_moe", ["w1", "w3", "w2"]
        if self._experts:
            yield "ffn_gate_inp", [f"{block}.gate"], (self._experts, hidden), False
        for part, name in zip(_MLP, names, strict=True):
            shape = (hidden, inner) if part == "down" else (inner, hidden)
            if experts := [f"{block}.experts.{i}.{name}" for i in range(self._experts)]:
                yield f"ffn_{part}_exps", experts, (self._experts, *shape), False
            else:
                yield (
                    f"ffn_{part}",
                    [f"mlp.{name}"],
                    shape,
                    is_llama and bool(config.get("mlp_bias")),
                )
