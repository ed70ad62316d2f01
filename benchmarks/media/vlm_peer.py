"""One side's run on rows of an image and its caption. Prints the seconds that it timed, as JSON."""

import argparse
import json
import tempfile
import time
from pathlib import Path

QUESTIONS = ["What is in this picture?", "Which colours does it have?"]


def chat_of(image, *texts):
    parts = [{"type": "image", "path": image}, {"type": "text", "text": texts[0]}]
    later = [
        {"role": ("assistant", "user")[at % 2], "content": [{"type": "text", "text": text}]}
        for at, text in enumerate(texts[1:])
    ]
    return [{"role": "user", "content": parts}, *later]


def timed(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def ask_headrace(rows, options):
    """For each image, the first token of an answer, and then that of a second question."""
    import headrace

    flags = {key: getattr(options, key) for key in ("precision", "threads", "split_images")}
    with headrace.LLM(options.model, **flags) as llm:
        return [
            [
                timed(llm.chat, chat_of(row["image"], *texts), max_tokens=1)
                for texts in (QUESTIONS[:1], [QUESTIONS[0], row["completion"], QUESTIONS[1]])
            ]
            for row in rows
        ]


def load(options):
    """The model, and what makes its inputs of a chat."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(options.threads)
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[options.precision]
    processor = AutoProcessor.from_pretrained(options.model)
    processor.image_processor.do_image_splitting = options.split_images == "on"

    def inputs_of(chat, prompt):
        return processor.apply_chat_template(
            chat, add_generation_prompt=prompt, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(dtype)

    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=dtype)
    return model, processor.tokenizer, inputs_of


def ask_transformers(rows, options):
    model, _, inputs_of = load(options)

    def ask(row):
        inputs = inputs_of(chat_of(row["image"], QUESTIONS[0]), True)
        model.generate(**inputs, max_new_tokens=1, do_sample=False)

    return [[timed(ask, row)] for row in rows]


def train_peft(rows, options):
    """From the loaded model to the saved adapter, an example a step. Only labels get logits."""
    import peft
    import torch

    model, tokenizer, inputs_of = load(options)
    start = time.perf_counter()
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    model = peft.get_peft_model(model, config).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, fused=True)
    for row in rows * options.epochs:
        inputs = inputs_of(chat_of(row["image"], row["prompt"], row["completion"]), False)
        count = len(tokenizer.tokenize(f" {row['completion']}<end_of_utterance>\n"))
        logits = model(**inputs, use_cache=False, logits_to_keep=count + 1).logits[0, :-1]
        torch.nn.functional.cross_entropy(logits.float(), inputs.input_ids[0, -count:]).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
    return time.perf_counter() - start


def main():
    jobs = {job.__name__: job for job in (ask_headrace, ask_transformers, train_peft)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--split-images", choices=["on", "off"], required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.data.read_text().splitlines()]
    print(json.dumps(jobs[options.job](rows, options)))


if __name__ == "__main__":
    main()
