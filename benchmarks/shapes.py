"""Models of real shapes with random weights, and random data. Speed does not depend on values."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

_QWEN = {"model_type": "qwen2", "vocab_size": 151936, "num_key_value_heads": 2}
_LLAMA = {"model_type": "llama", "tie_word_embeddings": True}
_QWEN_MOE = _QWEN | {"model_type": "qwen3_moe", "num_key_value_heads": 4, "norm_topk_prob": True}
_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}


def _shape(base, hidden, inner, layers, heads, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return base | sizes | {"num_attention_heads": heads, "max_position_embeddings": 32768} | more


SHAPES = {
    "Qwen2.5-7B": _shape(
        _QWEN,
        3584,
        18944,
        28,
        28,
        num_key_value_heads=4,
        vocab_size=152064,
        max_position_embeddings=131072,
    ),
    "Qwen2.5-1.5B": _shape(_QWEN, 1536, 8960, 28, 12, tie_word_embeddings=True),
    "Qwen2.5-0.5B": _shape(_QWEN, 896, 4864, 24, 14, tie_word_embeddings=True),
    "Qwen3-30B-A3B": _shape(_QWEN_MOE, 2048, 6144, 48, 32, moe_intermediate_size=768, **_EXPERTS),
    "Qwen3-30B-A3B-4-layers": _shape(
        _QWEN_MOE, 2048, 6144, 4, 32, moe_intermediate_size=768, **_EXPERTS
    ),
    "Qwen3.5-0.8B": _shape(
        {"model_type": "qwen3_5_text", "vocab_size": 248320, "linear_num_value_heads": 16},
        *(1024, 3584, 24, 8),
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
    "SmolLM2-135M": _shape(_LLAMA, 576, 1536, 30, 9, num_key_value_heads=3, vocab_size=49152),
    "GPT-2": {
        "model_type": "gpt2",
        "vocab_size": 50257,
        "n_embd": 768,
        "n_head": 12,
        "n_layer": 12,
    },
    "Llama-25M": _shape(_LLAMA, 384, 1024, 12, 6, num_key_value_heads=2, vocab_size=16000),
    "Qwen3-60M": _shape(
        {"model_type": "qwen3"}, 512, 2048, 6, 8, num_key_value_heads=4, vocab_size=32000
    ),
    "Mistral-7M": _shape(
        {"model_type": "mistral", "sliding_window": 256},
        *(256, 768, 6, 4),
        num_key_value_heads=2,
        vocab_size=4000,
    ),
}


def miniature_of(name):
    """The name of a shape with the same kinds of layer, small enough for a rehearsal."""
    shape = SHAPES[name] | _shape({"vocab_size": 1000}, 128, 256, 4, 4, num_key_value_heads=2)
    smaller = {"head_dim": 32, "num_experts": 16, "moe_intermediate_size": 32}
    shape |= {key: value for key, value in smaller.items() if key in shape}
    if "linear_num_value_heads" in shape:
        shape |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    SHAPES[f"{name}-miniature"] = shape
    return f"{name}-miniature"


def write_model(name, folder, **settings):
    """Piece by piece, so that it needs little memory."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | settings))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]))
    header, end = {}, 0
    for key, weight in model.named_parameters():
        start, end = end, end + 2 * weight.numel()
        header[key] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # As the safetensors library pads it.
    torch.manual_seed(0)
    # A prime length, so that no two rows repeat.
    noise = (0.02 * torch.randn(4_000_037)).bfloat16()
    pools = [memoryview(pool.view(torch.uint8).numpy()) for pool in (noise, noise + 1)]
    pieces = []
    for key, weight in model.named_parameters():
        pool = pools[weight.dim() == 1 and key.endswith("weight")]
        start, end = (8 + len(text) + offset for offset in header[key]["data_offsets"])
        pieces += [(pool[: end - at], at) for at in range(start, end, len(pool))]
    with (folder / "model.safetensors").open("wb", buffering=0) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            written = sum(threads.map(lambda piece: os.pwrite(file.fileno(), *piece), pieces))
    if written != end - 8 - len(text):
        raise OSError(f"{folder} has no room for the model")
    return folder


def bytes_of_a_token(folder):
    """What decoding must read of the files: not g_idx, nor an embedding that is only looked up."""
    sizes = {}
    for file in folder.glob("*.safetensors"):
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        sizes |= {name: t["data_offsets"][1] - t["data_offsets"][0] for name, t in header.items()}
    if "lm_head.weight" in sizes:
        del sizes["model.embed_tokens.weight"]
    return sum(size for name, size in sizes.items() if not name.endswith("g_idx"))


def write_data(name, path, lengths):
    draw, ids = random.Random(0), range(SHAPES[name]["vocab_size"])
    rows = ({"input_ids": draw.choices(ids, k=length)} for length in lengths)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
