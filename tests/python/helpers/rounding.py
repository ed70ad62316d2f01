"""Bounds on bf16's errors: a small multiple of those that Transformers itself makes in bf16.

Each side's error is its distance from Transformers in fp32.
"""

import json
import shutil

import headrace
import torch

from helpers import reference
from helpers.steps import column
from helpers.support import VOCABULARY, edit_json

# On a CPU, a product with int8, FP6 or four-bit weights also rounds its input to int8. That is an
# error of its own, one to two times as large as bf16's.
BF16, INT8_INPUTS = 1.4, 2.5

_IDS = torch.randint(VOCABULARY, (90,), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _scores(folder, ids, dtype):
    logits = reference.load(folder, dtype)(ids[None]).logits[0, :-1]
    return logits.float().log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def score_errors(folder, plain, ids=_IDS, **options):
    """Ours with `folder` and Transformers' with `plain`, of each token's log-probability."""
    with headrace.LLM(folder, **options) as llm:
        [answer] = llm.generate(ids.tolist(), max_tokens=0, echo=True, logprobs=0)
    ours = torch.tensor([token.logprob for token in answer.logprobs[1:]])
    exact = _scores(plain, ids, torch.float32)
    return (ours - exact).abs(), (_scores(plain, ids, torch.bfloat16) - exact).abs()


def _with_every_expert(folder, count):
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-dense"), dirs_exist_ok=True)
    edit_json(copy / "config.json", num_experts_per_tok=count)
    return copy


def assert_bf16_scores(folder, plain, factor, **options):
    """`plain` is an unquantised model with the values of `folder`."""
    ours, theirs = score_errors(folder, plain, **options)
    config = json.loads((plain / "config.json").read_text())
    if experts := config.get("num_local_experts") or config.get("num_experts"):
        # Rounding sends a few tokens to another expert, on either side. So the bounds on every
        # token are for the same weights with every expert chosen.
        assert ours.median() < factor * theirs.median()
        dense = [_with_every_expert(each, experts) for each in (folder, plain)]
        ours, theirs = score_errors(*dense, **options)
    assert ours.norm() < factor * theirs.norm()
    assert ours.max() < 1.5 * factor * theirs.max()


def assert_bf16_steps(actual, exact, narrow):
    """The metrics of our run in bf16, and of the reference's in fp32 and in bf16.

    Ten numbers measure an error to within a factor of two, and our weights are rounded at spread
    thresholds, which doubles their variance.
    """
    for key in ("loss", "grad_norm"):
        ours, wanted, theirs = (torch.tensor(column(run, key)) for run in (actual, exact, narrow))
        assert (ours / wanted - 1).norm() < 3 * (theirs / wanted - 1).norm(), key
