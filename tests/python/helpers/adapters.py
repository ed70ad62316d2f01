"""PEFT's adapters, and the scores of one prompt on both sides. A GPU's host may lack PEFT."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from helpers import reference

IDS = [3, 17, 5, 200, 83, 82, 9, 5, 44, 0, 210]
TOKENS = [200, 5, 82, 83, 0]
WEIGHTS = "adapter_model.safetensors"


def save_adapter(model, folder, seed=0, **settings):
    """By PEFT, and moved away from its start, where it would change nothing."""
    import peft

    torch.manual_seed(seed)
    usual = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    adapted = peft.get_peft_model(reference.load(model), peft.LoraConfig(**usual | settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return folder


def load_adapter(model, folder, trainable=False):
    import peft

    base, names = reference.load(model), load_file(folder / WEIGHTS).keys()
    if hasattr(base.config, "text_config") and not any("language_model" in key for key in names):
        eager = dict.fromkeys(["attn_implementation", "experts_implementation"], "eager")
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **eager)
    adapted = peft.PeftModel.from_pretrained(base, folder, is_trainable=trainable)
    assert peft.get_peft_model_state_dict(adapted).keys() == names
    return adapted


def scores_of(model):
    with torch.no_grad():
        logprobs = model(torch.tensor([IDS])).logits[0, :-1].log_softmax(-1)
    return pytest.approx(logprobs[range(len(IDS) - 1), IDS[1:]].tolist(), abs=2e-4)


def our_scores(llm, **settings):
    [answer] = llm.generate(IDS, max_tokens=0, echo=True, logprobs=0, **settings)
    return [token.logprob for token in answer.logprobs[1:]]
