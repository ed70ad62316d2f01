"""Tiny models of every family with random weights, as Transformers saves them."""

import copy
import json
from dataclasses import dataclass, field

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from helpers.reference import auto_class
from helpers.support import VOCABULARY

# No size is a multiple of a vector's width.
_LLAMA = {
    "hidden_size": 60,
    "intermediate_size": 83,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_GPT2 = {"n_embd": 57, "n_head": 3, "n_layer": 2, "n_positions": 90}
_NO_DROPOUT = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}


@dataclass(frozen=True)
class Family:
    model_type: str
    config: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    sharded: bool = False
    version_4: bool = False  # The config is rewritten as Transformers 4 wrote it.
    as_in_memory: bool = False  # Experts are saved in stacks, and not as the Hub has them.
    towers: dict | None = None  # With them it is multimodal, and `config` is its text_config.


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


_SHORT = {"original_max_position_embeddings": 64, "factor": 4.0}
_LLAMA3 = _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT)
_WINDOWS = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
_QWEN_MOE = {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_MIXTRAL = {"num_local_experts": 5, "num_experts_per_tok": 2}
# A limit that the tiny model's values pass.
_GPT_OSS = {"num_local_experts": 7, "head_dim": 18, "sliding_window": 11, "swiglu_limit": 1.1}
_QWEN35 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 37,
    **_rope("default", partial_rotary_factor=0.5, mrope_section=[2, 2, 2]),
}
_GEMMA = {"num_hidden_layers": 3, "head_dim": 18, "sliding_window": 13}
_GEMMA3 = _GEMMA | {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 7,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4 = _GEMMA | {"global_head_dim": 40, "final_logit_softcapping": 2.5}
_LAYER_INPUTS = {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCABULARY}
# As its small models are: the last layers borrow their keys and values.
_GEMMA4_SMALL = {
    **_GEMMA4,
    **_LAYER_INPUTS,
    "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
_KEYS_AS_VALUES = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_MOE = {
    **_KEYS_AS_VALUES,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 37,
    "hidden_size_per_layer_input": 0,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_QWEN_VISION = {"vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 60}}
_SIGLIP = {"vision_config": _TOWER | {"num_attention_heads": 2, "image_size": 32}}
_GEMMA4_VISION = {
    "vision_config": _TOWER
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 8}
}

FAMILIES = {
    "llama": Family("llama", {"tie_word_embeddings": True}),
    "llama2-fp16-v4": Family(
        "llama", {"num_key_value_heads": 6, "pad_token_id": 0}, torch.float16, True, True
    ),
    "llama-biases": Family("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 18}),
    "llama-linear-rope": Family("llama", _rope("linear", factor=3.0), version_4=True),
    "llama3-bf16-sharded": Family("llama", _LLAMA3, torch.bfloat16, True),
    "llama3-v4": Family("llama", _LLAMA3, version_4=True),
    "mistral-window": Family("mistral", {"sliding_window": 13}),
    "mistral-no-window-v4": Family("mistral", {"sliding_window": None}, version_4=True),
    "qwen2-windows": Family("qwen2", _WINDOWS | {"tie_word_embeddings": True}),
    "qwen2-windows-v4": Family("qwen2", _WINDOWS, version_4=True),
    "qwen2-yarn-v4": Family("qwen2", _rope("yarn", **_SHORT), version_4=True),
    "qwen3": Family("qwen3", {"head_dim": 22}, torch.bfloat16),
    "qwen3-yarn": Family("qwen3", {"head_dim": 32, **_rope("yarn", beta_fast=8.0, **_SHORT)}),
    "gpt2": Family("gpt2", _NO_DROPOUT),
    "gpt2-untied": Family("gpt2", _NO_DROPOUT | {"tie_word_embeddings": False, "n_inner": 77}),
    "qwen3-moe": Family("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": True}, torch.bfloat16, True),
    "qwen3-moe-mixed-stacks": Family(
        "qwen3_moe",
        _QWEN_MOE | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 19},
        as_in_memory=True,
    ),
    "mixtral-v4": Family("mixtral", _MIXTRAL, version_4=True),
    "gpt-oss": Family("gpt_oss", _GPT_OSS),
    "qwen3.5": Family("qwen3_5", _QWEN35, torch.bfloat16, towers=_QWEN_VISION),
    "qwen3.5-moe": Family(
        "qwen3_5_moe",
        _QWEN35 | _QWEN_MOE | {"shared_expert_intermediate_size": 41, "linear_conv_kernel_dim": 3},
        as_in_memory=True,
        towers=_QWEN_VISION,
    ),
    "qwen3.5-moe-apart": Family(
        "qwen3_5_moe_text", _QWEN35 | _QWEN_MOE | {"shared_expert_intermediate_size": 40}
    ),
    "gemma3": Family("gemma3", _GEMMA3, towers=_SIGLIP),
    "gemma3-text": Family("gemma3_text", _GEMMA3 | {"tie_word_embeddings": False}),
    "gemma4-small": Family("gemma4", _GEMMA4_SMALL, towers=_GEMMA4_VISION),
    "gemma4-moe": Family("gemma4", _GEMMA4_MOE, torch.bfloat16, towers=_GEMMA4_VISION),
    "gemma4-unified-text": Family("gemma4_unified_text", _KEYS_AS_VALUES),
}


def _as_version_4(config):
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    if rope["rope_type"] in ("linear", "yarn"):
        rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
    return config


def save_tiny_model(family, folder, **overrides):
    sizes = _GPT2 if family.model_type == "gpt2" else _LLAMA
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    text = sizes | tokens | family.config | overrides
    settings = text if family.towers is None else {"text_config": text, **family.towers}
    config = AutoConfig.for_model(family.model_type, **copy.deepcopy(settings))
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    # The usual zeros and ones would hide a bias or a norm that is left out.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        for name, tensor in model.state_dict().items():
            if name.endswith("layer_scalar"):
                tensor.uniform_(0.6, 1.2)
            elif name.endswith("q_norm.weight") and family.model_type.startswith("gemma4"):
                # Its attention has no scale of its own, and so would magnify all rounding.
                tensor.mul_(len(tensor) ** -0.5)
            elif name.endswith("A_log"):
                tensor.uniform_(-4, 0)  # Some heads remember for long.
    model.to(family.dtype).save_pretrained(
        folder,
        max_shard_size="40KB" if family.sharded else "1GB",
        save_original_format=not family.as_in_memory,
    )
    if family.version_4:
        path = folder / "config.json"
        path.write_text(json.dumps(_as_version_4(json.loads(path.read_text()))))
    return folder


def with_tokenizer(folder):
    """Each number is a token."""
    vocabulary = {str(number): number for number in range(3, VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2} | vocabulary, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="<pad>"
    )
    wrapped.save_pretrained(folder)
    return wrapped


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BPE_VOCABULARY = 420
TEXTS = [
    "The river's race turns 12345 wheels,  doesn't it?\n\n\tIt does.",
    "Größere Räder drehen träge. 水車會轉。 กังหันน้ำ 🌊 the wheel, the race, the river",
]


def with_bpe(folder, style="bytes"):
    """Of bytes, or in SentencePiece's style, with fewer tokens than BPE_VOCABULARY."""
    special = ["<unk>", "<s>", "</s>"]
    if style == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        special, alphabet = special + [f"<0x{byte:02X}>" for byte in range(256)], []
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    stated = json.loads(tokenizer.to_str())
    tokenizer = Tokenizer.from_str(
        json.dumps(stated | {"added_tokens": stated["added_tokens"][:3]})
    )
    template = CHATML
    if style != "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        template = "{{ bos_token }}" + CHATML
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer
