"""What each candidate for a weight format costs in quality, simulated in PyTorch on a real model.

Every matrix is rounded, the head too. The divergence from the unrounded model's predictions is far
less noisy than perplexity, so a few thousand tokens rank the candidates.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def float_grid(exponent_bits, fraction_bits):
    steps = 2**fraction_bits
    fields = [divmod(code, steps) for code in range(steps << exponent_bits)]
    return torch.tensor([f if e == 0 else (steps + f) << (e - 1) for e, f in fields]).float()


GRIDS = {"int8": torch.arange(128.0), "E2M3": float_grid(2, 3), "E3M2": float_grid(3, 2)}
# A grid, the values under one scale (0 is a row), the scales tried, and the same for activations.
CANDIDATES = [
    ("int8", 0, 1, 0),
    ("int8", 32, 1, 0),
    ("int8", 32, 1, 32),
    ("int8", 32, 1, 64),
    ("E3M2", 0, 1, 0),
    ("E2M3", 0, 1, 0),
    ("E3M2", 32, 1, 0),
    ("E2M3", 32, 1, 0),
    ("E2M3", 64, 8, 0),
    ("E2M3", 32, 8, 0),
    ("E2M3", 32, 8, 32),
]


def rounded(matrix, grid, group, tries=1):
    values = matrix.reshape(-1, group or matrix.shape[-1])
    halves = (grid[1:] + grid[:-1]) / 2
    # Every boundary between two codes is a multiple of a half.
    nearest = grid[torch.bucketize(torch.arange(2 * grid[-1] + 1) / 2, halves, right=True)]
    sizes = values.abs()
    largest = sizes.amax(1, keepdim=True).clamp_min(1e-30)
    best, least = torch.empty_like(values), torch.full_like(largest, torch.inf)
    for top in grid[-1] * (1 + 1 / 60 - torch.arange(tries) / 30) if tries > 1 else grid[-1:]:
        scale = (largest / top).bfloat16().float()
        guess = nearest[(sizes * (2 / scale)).clamp_max(2 * grid[-1]).int()] * scale
        error = (guess - sizes).square().sum(1, keepdim=True)
        best, least = torch.where(error < least, guess, best), torch.minimum(error, least)
    return best.copysign(values).view_as(matrix)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=2, help="of 1,024 tokens")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = options.text.read_text()[: options.windows * 8192]
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids
    ids = ids[0, : options.windows * 1024].view(-1, 1024)
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    originals = [linear.weight.bfloat16() for linear in linears]

    def predict():
        return torch.cat([model(row[None]).logits[0, :-1].log_softmax(-1) for row in ids])

    def loss(predictions):
        return -predictions.gather(1, ids[:, 1:].reshape(-1, 1)).mean()

    exact, held = predict(), None
    print("| Codes | Group | Scales tried | Activations | Divergence | Perplexity |")
    for *weights, activations in CANDIDATES:
        name, group, tries = weights
        for linear, original in zip(linears, originals, strict=True) if weights != held else ():
            for to, part in zip(linear.weight.split(128), original.split(128), strict=True):
                to.copy_(rounded(part.float(), GRIDS[name], group, tries))
        held = weights

        def round_input(_, inputs, size=activations):
            return rounded(inputs[0], GRIDS["int8"], size) if size else None

        hooks = [linear.register_forward_pre_hook(round_input) for linear in linears]
        own = predict()
        for hook in hooks:
            hook.remove()
        divergence = (exact.exp() * (exact - own)).sum(1).mean()
        print(
            f"| {name} | {group or 'row'} | {tries} | {activations or 'exact'} | {divergence:.4f} "
            f"| {(loss(own) - loss(exact)).exp() - 1:+.2%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
