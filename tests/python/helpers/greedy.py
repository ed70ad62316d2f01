"""Greedy answers, checked against the reference's logits."""

import random

import torch

from helpers.support import VOCABULARY

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}


def random_prompts(*lengths):
    draw = random.Random(0)
    return [draw.choices(range(VOCABULARY), k=length) for length in lengths]


def assert_greedy(model, prompt, answer, tolerance=2e-4):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer.token_ids])).logits[0]
    expected = logits[len(prompt) - 1 : -1].log_softmax(-1)
    assert answer.token_ids == expected.argmax(-1).tolist()
    top = torch.tensor([[value for _, value in token.top] for token in answer.logprobs])
    torch.testing.assert_close(top, expected.topk(3).values, atol=tolerance, rtol=0)
    assert [token.logprob for token in answer.logprobs] == top[:, 0].tolist()
