"""How much of a short LoRA run's gain in held-out loss is left in a merged model, or in a GGUF.

    python benchmarks/merging.py WORK [--runs sft dpo] [--outputs merged gguf-bf16 ...]

The adapters are trained once and stay in WORK. Transformers judges every output in fp32, but for
int8, which only Headrace reads. An output in 8 bits is compared with the untuned model in the same
format, so that its share leaves out what quantising costs any model.
"""

import argparse
import json
import tempfile
from pathlib import Path

import headrace
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parent.parent / "examples"
BETA = 0.1
RUNS = {"sft": {}, "dpo": {"objective": "dpo", "beta": BETA, "steps": 9, "batch_tokens": 480}}
EIGHT_BITS = ["gguf-q8_0", "int8"]
OUTPUTS = ["nearest", "merged", "gguf-bf16", "gguf-f16", "fp32-gguf-bf16", *EIGHT_BITS]


def read_rows(run, name):
    """For DPO, a ticket's answer in JSON is preferred to the same one in a sentence."""
    for line in (EXAMPLES / name).read_text().splitlines():
        *prompt, answer = json.loads(line)["messages"]
        if run == "sft":
            yield {"messages": [*prompt, answer]}
            continue
        sentence = "This is a {priority} priority ticket for the {team} team. {action}."
        worse = answer | {"content": sentence.format(**json.loads(answer["content"]))}
        yield {"prompt": prompt, "chosen": [answer], "rejected": [worse]}


def trained_adapter(run, work):
    adapter, data = work / run / "model", work / f"{run}.jsonl"
    if not adapter.exists():
        data.write_text("".join(json.dumps(row) + "\n" for row in read_rows(run, "tickets.jsonl")))
        headrace.train(MODEL, data, lora=16, out=adapter.parent, **RUNS[run])
    return adapter


class Judge:
    def __init__(self, run):
        self.run, self.chats = run, []
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        for row in read_rows(run, "tickets_held_out.jsonl"):
            *prompt, answer = row.get("messages") or row["prompt"] + row["chosen"]
            start = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
            for reply in [answer, *row.get("rejected", [])]:
                ids = tokenizer(reply["content"] + tokenizer.eos_token)["input_ids"]
                self.chats.append((start, ids))

    def logprobs(self, model):
        """Of each answer."""
        sums = []
        for start, ids in self.chats:
            logits = model(torch.tensor([start + ids[:-1]]), logits_to_keep=len(ids)).logits[0]
            sums.append(logits.log_softmax(-1)[range(len(ids)), ids].double().sum())
        return torch.stack(sums)

    def logprobs_in_int8(self, folder):
        with headrace.LLM(folder, weights="int8", precision="fp32", max_length=128) as llm:
            chats = [start + ids for start, ids in self.chats]
            answers = llm.generate(chats, max_tokens=0, echo=True, logprobs=0)
        tails = (
            answer.logprobs[-len(ids) :]
            for answer, (_, ids) in zip(answers, self.chats, strict=True)
        )
        return torch.tensor([sum(token.logprob for token in tail) for tail in tails])

    def gain(self, tuned, untuned):
        if self.run == "sft":
            return (tuned - untuned).sum() / sum(len(ids) for _, ids in self.chats)
        chosen, rejected = (BETA * (tuned - untuned)).view(-1, 2).T
        return (2 * (chosen - rejected).sigmoid()).log().mean()


def load(source, **options):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)


def logprobs_in(output, source, judge, work):
    """Of what Headrace writes. `fp32-` stands for the model of a run in fp32."""
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        if source != MODEL and not output.startswith("gguf-"):
            precision = "fp32" if output.startswith("fp32-") else None
            source = headrace.merge(source, out=Path(scratch) / "merged", precision=precision)[
                "model"
            ]
        if output == "merged":
            return judge.logprobs(load(source))
        if output == "int8":
            return judge.logprobs_in_int8(source)
        headrace.export(source, out=Path(scratch) / "model.gguf", gguf_type=output.split("-")[-1])
        return judge.logprobs(load(scratch, gguf_file="model.gguf"))


@torch.no_grad()
def measure(run, outputs, work):
    adapter, judge, model = trained_adapter(run, work), Judge(run), load(MODEL)
    untuned = judge.logprobs(model)
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    whole = judge.gain(judge.logprobs(model), untuned)
    print(f"{run}: the adapter lowers the held-out loss by {whole:.4f}", flush=True)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    for output in outputs:
        tuned = (
            judge.logprobs(model)
            if output == "nearest"
            else logprobs_in(output, adapter, judge, work)
        )
        start = logprobs_in(output, MODEL, judge, work) if output in EIGHT_BITS else untuned
        print(f"  {output:<16}{judge.gain(tuned, start) / whole:7.1%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--outputs", nargs="+", choices=OUTPUTS, default=OUTPUTS)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for run in arguments.runs:
        measure(run, arguments.outputs, arguments.work)


if __name__ == "__main__":
    main()
