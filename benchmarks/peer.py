"""One run of Transformers, PEFT or TRL. Prints the seconds that it timed, as a JSON list."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def run_transformers(model, rows, options):
    """Every step, on unpadded batches, with fused AdamW and clipping as Trainer has them."""
    if options.checkpointing:
        model.gradient_checkpointing_enable()
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-5, fused=True)
    forward = torch.compile(model) if options.compile else model
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        forward = torch.nn.parallel.DistributedDataParallel(forward, gradient_as_bucket_view=True)
    seconds = []
    for batch in torch.tensor([row["input_ids"] for row in rows]).split(options.batch):
        ids = batch[rank::ranks]
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=options.precision == "bf16"):
            loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return seconds


def run_trl(model, rows, options):
    """The training loop of one epoch, without loading, tokenising or saving."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            num_train_epochs=1,
            assistant_only_loss=True,
            bf16=options.precision == "bf16",
            use_cpu=True,
            save_strategy="no",
        )
        result = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows)).train()
    return [result.metrics["train_runtime"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--lora", type=int, help="the rank, on every projection")
    for switch in ("--trl", "--compile", "--checkpointing"):
        parser.add_argument(switch, action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = [json.loads(line) for line in options.data.read_text().splitlines()]
    # Frozen weights need no fp32 master.
    dtype = torch.bfloat16 if options.lora and options.precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    if options.lora:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            r=options.lora, target_modules="all-linear", lora_alpha=2 * options.lora
        )
        model = get_peft_model(model, config)
    seconds = (run_trl if options.trl else run_transformers)(model, rows, options)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(seconds))


if __name__ == "__main__":
    main()
