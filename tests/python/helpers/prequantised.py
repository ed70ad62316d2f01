"""Pre-quantised checkpoints in FP8, AWQ and GPTQ, rounded to nearest.

FP8 is written by Transformers. stored/prequantised.tar.xz holds what the other two formats' own
writers make.
"""

import json
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def pack(numbers, order=range(8)):
    """Eight of each row's to a word."""
    eights = numbers.int().unflatten(1, (-1, 8))
    return sum(eights[:, :, own] << 4 * place for place, own in enumerate(order)).contiguous()


def to_fp8(matrix, settings, scale_type):
    (rows, cols), block = matrix.shape, settings["weight_block_size"]
    # Transformers takes whole blocks only, where DeepSeek's last ones may be short.
    padded = torch.nn.functional.pad(matrix, (0, -cols % block[1], 0, -rows % block[0]))
    config = FineGrainedFP8Config(weight_block_size=block)
    made = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"m.weight": padded})
    codes = made["m.weight"][:rows, :cols].contiguous()
    scales = made["m.weight_scale_inv"].to(scale_type or torch.float32)
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread[:rows, :cols]


def to_four_bits(matrix, settings, scale_type):
    values, inputs = matrix.float().T.contiguous(), matrix.shape[1]
    depth = inputs if settings["group_size"] == -1 else settings["group_size"]
    order = torch.randperm(inputs) if settings.get("desc_act") else torch.arange(inputs)
    groups = order.argsort() // depth
    low = torch.stack([part.amin(0).clamp(max=0) for part in values[order].split(depth)])
    high = torch.stack([part.amax(0).clamp(min=1e-4) for part in values[order].split(depth)])
    if settings.get("sym"):
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / 15).to(scale_type or torch.float16)
    zeros = (-low / (high - low) * 15).round()
    codes = ((values / scales[groups]).round() + zeros[groups]).clamp(0, 15)
    if settings["quant_method"] == "awq":
        tensors = {"qweight": pack(codes, AWQ_ORDER), "qzeros": pack(zeros, AWQ_ORDER)}
    else:
        less = settings.get("checkpoint_format", "gptq") == "gptq"
        tensors = {"qweight": pack(codes.T).T.contiguous(), "g_idx": groups.int()}
        if "meta" in settings:  # GPTQModel takes the ones from a whole word.
            tensors["qzeros"] = pack(zeros) - less * 0x11111111
        else:
            tensors["qzeros"] = pack((zeros - less * 1) % 16)
    return tensors | {"scales": scales}, ((codes - zeros[groups]) * scales[groups]).T


def quantise(matrix, settings, scale_type=None):
    """A module's tensors, and the [out, in] that they stand for."""
    writer = to_fp8 if settings["quant_method"] == "fp8" else to_four_bits
    return writer(matrix, settings, scale_type)


def save_prequantised(source, folder, settings, skipped=(".gate",), scale_type=None):
    """Returns the folder, and beside it a plain model with the same values."""
    torch.manual_seed(0)
    checkpoint, values = {}, {}
    for file in source.glob("*.safetensors"):
        for name, tensor in sorted(load_file(file).items()):
            module = name.removesuffix(".weight")
            in_layer = (".layers." in name or ".h." in name) and "vision" not in name
            if tensor.dim() != 2 or not in_layer or module.endswith(tuple(skipped)):
                checkpoint[name], values[name] = tensor, tensor.float()
                continue
            turned = ".c_" in name  # GPT-2's projections
            own, meant = quantise(tensor.T if turned else tensor, settings, scale_type)
            checkpoint |= {f"{module}.{key}": part for key, part in own.items()}
            values[name] = (meant.T if turned else meant).contiguous()
    plain = folder.with_name(f"{folder.name}-plain")
    for target, tensors in ((folder, checkpoint), (plain, values)):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder, plain
