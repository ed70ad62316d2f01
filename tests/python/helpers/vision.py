"""Tiny vision-language models, each with its tokenizer, template and processor, and images."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from helpers import talkers
from helpers.tiny_models import FAMILIES, Family, save_tiny_model

_TOWER = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2}
_SIGLIP = _TOWER | {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 60, "patch_size": 4}
_GEMMA4 = _TOWER | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 12}
_GEMMA4 |= {"patch_size": 2, "position_embedding_size": 256}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_GEMMA4_KIND = {
    "template": "gemma4_v5",
    "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "ids": {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
    "images": ("Gemma4", {"patch_size": 2, "max_soft_tokens": 70}),
    "processor": ("Gemma4", {}),
}
# An image takes 16 tokens a tile in SmolVLM, 16 in Gemma 3, up to 70 in Gemma 4, up to 48 in Qwen.
VISION = {
    "smolvlm": {
        "family": Family(
            "idefics3",
            {"model_type": "llama", "pad_token_id": 0},
            towers={"vision_config": _SIGLIP, "scale_factor": 2, "pad_token_id": 0},
        ),
        "template": "smolvlm",
        "more_tokens": [
            "<fake_token_around_image>",
            "<image>",
            "<end_of_utterance>",
            "<global-img>",
        ]
        + [f"<row_{y}_col_{x}>" for y in (1, 2) for x in (1, 2)],
        "ids": {"image_token_id": "<image>"},
        "images": (
            "Idefics3",
            {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        ),
        "processor": ("Idefics3", {"image_seq_len": 16}),
    },
    "gemma3": {
        "family": Family(
            "gemma3",
            FAMILIES["gemma3"].config,
            towers={
                "vision_config": _SIGLIP | {"vision_use_head": False},
                "mm_tokens_per_image": 16,
            },
        ),
        "template": "gemma3",
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "ids": {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        "images": ("Gemma3", {"size": {"height": 32, "width": 32}}),
        "processor": ("Gemma3", {"image_seq_length": 16}),
    },
    # As its small models are: causal, with inputs for each layer, and clipped products.
    "gemma4-small": _GEMMA4_KIND
    | {
        "family": Family(
            "gemma4",
            FAMILIES["gemma4-small"].config | {"vocab_size_per_layer_input": 1100},
            towers={"vision_config": _GEMMA4 | {"use_clipped_linears": True}},
        )
    },
    # As its large ones are: an image's tokens see each other, and are standardised.
    "gemma4-large": _GEMMA4_KIND
    | {
        "family": Family(
            "gemma4",
            FAMILIES["gemma4-moe"].config | {"use_bidirectional_attention": "vision"},
            towers={"vision_config": _GEMMA4 | {"standardize": True}},
        )
    },
    "qwen3.5": {
        "family": Family(
            "qwen3_5",
            FAMILIES["qwen3.5"].config,
            towers={"vision_config": _QWEN | {"num_position_embeddings": 25}},
        ),
        "template": "qwen3_5_nothink",
        "more_tokens": ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
        "ids": {
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        "images": (
            "Qwen2VL",
            _HALVES | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 3072}},
        ),
        "processor": ("Qwen3VL", {}),
    },
}


def _tokenizer(name):
    kind = VISION[name]
    source, named = talkers.gemma_tokenizer() if "gemma" in name else talkers.qwen_tokenizer()
    inner = Tokenizer.from_str(source)
    inner.add_special_tokens([*kind.get("more_tokens", ()), *kind.get("tokens", {}).values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>" if "gemma" in name else "<|endoftext|>",
        extra_special_tokens=kind.get("tokens", {}),
        **named,
    )


def processor_of(name, **changes):
    """Transformers' own, with its PIL backend. `changes` are to the image processor's settings."""
    kind = VISION[name]
    (images, settings), (own, more) = kind["images"], kind["processor"]
    parts = {"tokenizer": _tokenizer(name), "chat_template": talkers.template_of(kind["template"])}
    parts["image_processor"] = getattr(transformers, f"{images}ImageProcessorPil")(
        **settings | changes
    )
    if own in ("Gemma4", "Qwen3VL"):
        parts["video_processor"] = getattr(transformers, f"{own}VideoProcessor")()
    if own == "Gemma4":
        parts["feature_extractor"] = transformers.Gemma4AudioFeatureExtractor()
    return getattr(transformers, f"{own}Processor")(**parts, **more)


def save_vision_model(name, folder, tower=None, **overrides):
    """One of VISION, in fp32, with a context of 1,024. `overrides` are to its text_config.

    Those in `tower` are to its vision_config.
    """
    kind, processor = VISION[name], processor_of(name)
    id_of, family = processor.tokenizer.convert_tokens_to_ids, kind["family"]
    ids = {key: id_of(token) for key, token in kind["ids"].items()}
    sizes = {"vocab_size": 1100, "max_position_embeddings": 1024}
    sizes["eos_token_id"] = processor.tokenizer.eos_token_id
    towers = family.towers | {"vision_config": family.towers["vision_config"] | (tower or {})}
    family = Family(family.model_type, family.config, towers=towers | ids)
    save_tiny_model(family, folder, **sizes | overrides)
    processor.save_pretrained(folder)
    # Buffers start at values that would hide them if they were left out.
    tensors, draw = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    ranges = {
        "put_min": (-2, -0.5),
        "put_max": (0.5, 2),
        "std_bias": (-1, 1),
        "std_scale": (0.1, 2),
    }
    for key, tensor in tensors.items():
        for bounds in (ranges[end] for end in ranges if key.endswith(end)):
            tensors[key] = torch.empty_like(tensor).uniform_(*bounds, generator=draw)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def picture(seed=0, size=(70, 45), mode="RGB"):
    """Smooth blotches, of this width and height."""
    bands = len(Image.new(mode, (1, 1)).getbands())
    values = np.random.default_rng(seed).bytes(6 * 5 * bands)
    return Image.frombytes(mode, (6, 5), values).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    with io.BytesIO() as file:
        image.save(file, kind, **options)
        return file.getvalue()


def image_url(image, padding_bytes=0, **more):
    """As a part of a message in OpenAI's form."""
    url = (
        "data:image/png;base64," + base64.b64encode(encoded(image) + bytes(padding_bytes)).decode()
    )
    return {"type": "image_url", "image_url": {"url": url, **more}}


def asking(*parts):
    """A user's message of texts and PIL images, in Transformers' form."""
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return {"role": "user", "content": content}


def inputs_of(processor, messages, prompt=True):
    """What Transformers' model takes for one chat."""
    needs_parts = isinstance(processor, transformers.Idefics3Processor)
    listed = [
        m | {"content": [{"type": "text", "text": m["content"]}]}
        if needs_parts and isinstance(m["content"], str)
        else m
        for m in messages
    ]
    return processor.apply_chat_template(
        listed, add_generation_prompt=prompt, tokenize=True, return_dict=True, return_tensors="pt"
    )
