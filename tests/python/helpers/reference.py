"""Fine-tuning by Transformers and torch.optim.AdamW in fp32, one unpadded example at a time."""

import itertools

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    get_scheduler,
)


def auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def load(folder):
    """Fails if the folder lacks a tensor or has one too many."""
    model, report = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model.eval()


def batches(rows, batch_tokens):
    """Whole examples in file order, epoch after epoch."""
    while True:
        batch = []
        for row in rows:
            if batch and sum(len(r["input_ids"]) for r in [*batch, row]) > batch_tokens:
                yield batch
                batch = []
            batch.append(row)
        yield batch


def mean_loss(model, rows):
    """Also runs backward, where gradients are enabled."""
    count = sum(label != -100 for row in rows for label in row["labels"][1:])
    total = 0.0
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        loss = model(input_ids=ids, labels=labels, num_items_in_batch=count).loss
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total


def train(model, rows, *, steps, batch_tokens, lr, schedule, warmup, weight_decay, clip):
    """Returns a line of metrics for each step."""
    groups = [{"params": [], "weight_decay": weight_decay}, {"params": [], "weight_decay": 0.0}]
    for name, parameter in model.named_parameters():
        # The biases of a layer's experts are stacked into a matrix.
        groups[parameter.dim() == 1 or name.endswith("bias")]["params"].append(parameter)
    optimizer = torch.optim.AdamW(groups, lr=lr)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = get_scheduler(name, optimizer, warmup, steps)
    metrics = []
    for batch in itertools.islice(batches(rows, batch_tokens), steps):
        loss = mean_loss(model, batch)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        metrics.append(
            {
                "loss": loss,
                "grad_norm": norm.item(),
                "learning_rate": scheduler.get_last_lr()[0],
                "tokens": sum(len(row["input_ids"]) for row in batch),
            }
        )
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return metrics
