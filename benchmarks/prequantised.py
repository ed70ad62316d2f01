"""Pre-quantised checkpoints in FP8, AWQ and GPTQ."""

import json
import sys
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file
from shapes import SHAPES
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
from helpers.prequantised import AWQ, FP8, GPTQ, quantise, save_prequantised

__all__ = ["QUANTISATIONS", "save_prequantised", "write_prequantised"]

QUANTISATIONS = {"awq": AWQ, "gptq": GPTQ, "gptq-desc_act": GPTQ | {"desc_act": True}, "fp8": FP8}


def write_prequantised(shape, folder, settings):
    """With random weights, and a file for each module. As usual, the tables are not quantised."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape]))
    torch.manual_seed(0)
    dtype = torch.bfloat16 if settings is FP8 else torch.float16

    @cache
    def tensors_of(size, is_quantised):
        values = torch.randn(size, dtype=dtype).mul_(0.02).add_(len(size) == 1)
        return quantise(values, settings)[0] if is_quantised else None, values

    folder.mkdir()
    files = {}
    for name, weight in model.named_parameters():
        parts, values = tensors_of(weight.shape, name.endswith("_proj.weight"))
        module = name.removesuffix("weight")
        tensors = {module + key: part for key, part in parts.items()} if parts else {name: values}
        save_file(tensors, folder / f"{name}.safetensors")
        files |= dict.fromkeys(tensors, f"{name}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = SHAPES[shape] | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
