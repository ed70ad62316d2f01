"""From the engine's model to the settings and the tensors that llama.cpp expects."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from headrace import _engine
from headrace.convert.merging import own_precision
from headrace.errors import InputError
from headrace.files import read_object
from headrace.hub import ModelSource

CONVERTER = (
    "Try llama.cpp's converter, convert_hf_to_gguf.py, on the model's folder. "
    "For an adapter, `headrace merge` makes one."
)

# llama.cpp's name for each family.
_FAMILIES = {"llama": "llama", "mistral": "llama", "mixtral": "llama"}
_FAMILIES |= {"qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}
# llama.cpp's name for each module, in the order of its files.
_MODULES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "q_norm": "attn_q_norm",
    "k_proj": "attn_k",
    "k_norm": "attn_k_norm",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "gate": "ffn_gate_inp",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# The kinds that the file can state. Only llama takes a divisor for each frequency too.
_ROPES = ("default", "linear", "yarn")
# What llama.cpp assumes of YaRN, whatever the file says.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": 0}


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
    if config.get("headrace_encoders"):
        raise InputError(
            f"{path}: this model is composed, and a GGUF has no place for its encoders\n"
            "  Run it with `headrace serve`, and shrink it with `headrace quantize`."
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
        self._source, self.model = source, source.shape
        self._own = own = json.loads(_engine.describe_model(self.model))
        self.architecture, self._rope = _FAMILIES[own["family"]], own["rope"]
        config = read_object(source.config)
        self._scaling = _stated(config.get("rope_scaling")) or _stated(
            config.get("rope_parameters")
        )
        self.is_fp16 = own_precision(source) == "fp16"
        self.tensors = self._tensors()
        self._shapes = {tensor.name: tensor.shape for tensor in self.tensors}
        self._hidden = self._shapes["token_embd.weight"][1]
        self._check(config)

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(
            f"{self._source.config}: --gguf cannot write a {self._own['family']} model with {what}"
        )

    def _check(self, config: dict[str, Any]) -> None:
        own, kind = self._own, self._rope["type"]
        if self.architecture == "qwen2" and own["heads"] * own["head_dim"] != self._hidden:
            self._refuse("a head_dim other than hidden_size / num_attention_heads")
        if self.architecture.startswith("qwen3") and "blk.0.attn_q.bias" in self._shapes:
            self._refuse("attention_bias")
        if self.architecture == "qwen3moe":
            if any(name.endswith("ffn_up.weight") for name in self._shapes):
                self._refuse("layers that have no experts")
            if not config.get("norm_topk_prob"):
                self._refuse("norm_topk_prob false")
        if kind not in _ROPES + ("llama3",) * (self.architecture == "llama"):
            self._refuse(f"{kind} rope scaling")
        for key, usual in _YARN.items():
            if kind == "yarn" and self._scaling.get(key, usual) != usual:
                self._refuse(f"YaRN's {key} {self._scaling[key]}")

    def describe(self, writer: GGUFWriter, warnings: list[str]) -> None:
        own, rope, context = self._own, self._rope, self.model.max_positions
        if 0 < (window := max(own["windows"], default=0)) < context:
            context = window
            warnings.append(
                "llama.cpp has no sliding window for this family, so the file's context is the "
                f"window: {context:,} tokens"
            )
        writer.add_context_length(context)
        writer.add_vocab_size(self.model.vocabulary)
        writer.add_block_count(own["layers"])
        writer.add_embedding_length(self._hidden)
        writer.add_feed_forward_length(own["inner"])
        writer.add_head_count(own["heads"])
        writer.add_head_count_kv(own["kv_heads"])
        writer.add_key_length(own["head_dim"])
        writer.add_value_length(own["head_dim"])
        writer.add_rope_dimension_count(own["head_dim"])
        writer.add_layer_norm_rms_eps(own["epsilon"])
        writer.add_rope_freq_base(rope["theta"])
        if rope["type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(rope["type"]))
            writer.add_rope_scaling_factor(rope["factor"])
            writer.add_rope_scaling_orig_ctx_len(int(rope["trained"]))
        if experts := self._shapes.get("blk.0.ffn_up_exps.weight"):
            writer.add_expert_count(experts[0])
            writer.add_expert_used_count(own["chosen_experts"])
            if self.architecture == "qwen3moe":
                writer.add_expert_feed_forward_length(experts[1])

    def _llama3_divisors(self) -> Tensor:
        """By which llama.cpp divides each frequency."""
        rope, width = self._rope, self._own["head_dim"]
        low, high = self._scaling["low_freq_factor"], self._scaling["high_freq_factor"]
        turns = rope["trained"] * rope["theta"] ** -(np.arange(0, width, 2) / width) / math.tau
        share = np.clip((high - turns) / (high - low), 0, 1)
        divisors = (1 / (1 - share + share / rope["factor"])).astype("<f4")
        return Tensor("rope_freqs.weight", divisors.shape, (), 0, bytes(divisors))

    def _tensors(self) -> list[Tensor]:
        placed: dict[tuple[int, int, bool], Tensor] = {}
        layer = 0  # The embedding sorts into the first layer, and the head into the last.
        for source, shape in self._own["tensors"]:
            module, kind = source.split(".")[-2:]
            module = _MIXTRAL.get(module, module)
            name = _MODULES[module]
            if numbers := [int(number) for number in re.findall(r"\.(\d+)\.", source)]:
                name = f"blk.{(layer := numbers[0])}.{name}" + "_exps" * (len(numbers) > 1)
            place = layer, list(_MODULES).index(module), kind == "bias"
            sources = (*placed[place].sources, source) if place in placed else (source,)
            stack = (len(sources),) * (len(numbers) > 1)
            # llama's rope turns neighbours, and that of Transformers a head's two halves.
            turned = self.architecture == "llama" and module in ("q_proj", "k_proj")
            head_rows = self._own["head_dim"] * turned
            placed[place] = Tensor(f"{name}.{kind}", (*stack, *shape), sources, head_rows)
        divisors = [self._llama3_divisors()] if self._rope["type"] == "llama3" else []
        return divisors + [placed[place] for place in sorted(placed)]
