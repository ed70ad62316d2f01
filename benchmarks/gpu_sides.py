"""One side of one work of gpu.py, in a process of its own. It prints a line of JSON a figure.

"Busy" is the share of the time in which a kernel runs. Kernels are timed by torch's profiler, in a
repeat of the work, so that the profiler slows nothing that is reported as a rate.
"""

import json
import os
import random
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

# The profiler keeps a record of each kernel, and a mixture launches tens of thousands a step.
PROFILED_TOKENS = 8


def say(**figure):
    print(json.dumps(figure), flush=True)


def covered(spans):
    """The length of the union of (start, end) pairs."""
    total, reached = 0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


class Clock:
    """Of the card, or in a rehearsal of the CPU, whose operators then count as kernels."""

    def __init__(self, job):
        self.device = "cpu" if job.rehearse else "cuda"
        self._wait = torch.get_device_module(self.device).synchronize
        self.kernel_seconds("", lambda: None)  # The first start of the profiler is slow.

    def seconds(self, action):
        self._wait()
        start = time.perf_counter()
        action()
        self._wait()
        return time.perf_counter() - start

    def kernel_seconds(self, title, action):
        """Also logs the kernels that took the most.

        Where the work goes on after `action`, that returns the seconds that are to count.
        """
        kind = self.device.upper()
        with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
            window_seconds = action()
        spans, totals, counts = [], Counter(), Counter()
        for event in profiler.profiler.kineto_results.events():
            name = event.name()
            is_copy = name.startswith(("Memcpy", "Memset"))
            if event.device_type() == getattr(DeviceType, kind) and not is_copy:
                spans.append((event.start_ns(), event.end_ns()))
                totals[name] += event.duration_ns()
                counts[name] += 1
        if spans:
            print(f"{title}: {len(spans):,} kernels", file=sys.stderr)
        for name, total in totals.most_common(12):
            print(f"{total / 1e6:10.2f} ms {counts[name]:7} x {name[:150]}", file=sys.stderr)
        if spans and window_seconds:
            last = min(spans)[0] + window_seconds * 1e9
            spans = [(start, min(end, last)) for start, end in spans if start < last]
        return covered(spans) / 1e9

    def bytes_per_second(self):
        """Of the memory: the better of a read, and of a copy with both directions counted."""
        values = torch.rand(2, 2**28 if self.device == "cuda" else 2**20, device=self.device)
        ways = (values.sum, lambda: values[0].copy_(values[1]))
        turns = [lambda way=way: [way() for _ in range(10)] for way in ways] * 3
        return 10 * values.nbytes / min(map(self.seconds, turns))


def peer_model(job, clock):
    """Made on the card, which is quicker than reading it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(clock.device):
        config = AutoConfig.for_model(**job.config)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@contextmanager
def within_memory(**point):
    try:
        yield
    except torch.OutOfMemoryError:
        say(**point, rate=None)


def train_ours(job, clock):
    """Follows a run by its metrics, and leaves it before the export."""
    import headrace

    out, failures = Path(job.run), []
    steps = job.warm_steps + job.timed_steps

    def run():
        try:
            options = {"batch_tokens": job.examples * job.length, "steps": steps + 2}
            headrace.train(job.model, job.data, out=out, save_every=0, **options, **job.options)
        except Exception as error:
            failures.append(error)

    def lines_after(step):
        metrics = out / "metrics.jsonl"
        while not metrics.exists() or metrics.read_text().count("\n") < step:
            if failures:
                raise failures[0]
            time.sleep(0.002)
        return [json.loads(line) for line in metrics.read_text().splitlines()[:step]]

    threading.Thread(target=run, daemon=True).start()
    lines = lines_after(steps)[job.warm_steps :]
    seconds = sum(line["seconds"] for line in lines)
    busy = driver_busy = sum(line.get("kernel_seconds", 0) for line in lines) / seconds
    if job.warm_steps:
        kernels = clock.kernel_seconds("a step", lambda: lines_after(steps + 1)[-1]["seconds"])
        busy = kernels * len(lines) / seconds
    plan = json.loads((out / "plan.json").read_text())
    print(json.dumps({"plan": plan, "metrics": lines}), file=sys.stderr)
    say(
        rate=sum(line["tokens"] for line in lines) / seconds,
        busy=busy,
        driver_busy=driver_busy,
        planned_rate=plan["tokens_per_second"],
        faults=plan["warnings"] + ["a loss is not finite" for line in lines if "skipped" in line],
    )


def train_peer(job, clock):
    """With checkpointing, SDPA and fused AdamW. Full tuning is in plain bf16, with no master."""
    model = peer_model(job, clock)
    model.gradient_checkpointing_enable()
    if rank := job.options.get("lora"):
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=rank, target_modules="all-linear", lora_alpha=2 * rank)
        model = get_peft_model(model, config)
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-5, fused=True)
    ids = torch.randint(job.config["vocab_size"], (job.examples, job.length), device=clock.device)
    micro_batches = ids.split(job.peer_examples)

    def step(batches):
        for batch in batches:
            with torch.autocast(clock.device, torch.bfloat16):
                loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    with within_memory():
        step(micro_batches[:2])
        seconds = clock.seconds(lambda: step(micro_batches))
        short_step = partial(step, micro_batches[:2])
        busy = clock.kernel_seconds("a short step", short_step) / clock.seconds(short_step)
        say(rate=ids.numel() / seconds, busy=busy)


def time_points(job, clock, prefill, decode):
    """`prefill` takes new prompts, and `decode` so many more steps on the last."""
    draw, ids = random.Random(0), range(job.config["vocab_size"])

    def fresh(streams, length):
        return [draw.choices(ids, k=length) for _ in range(streams)]

    for streams, length in job.points:
        with within_memory(streams=streams, length=length):
            prefill(fresh(streams, min(length, 4096 // streams + 1)))
            decode(2)
            prefill_seconds = clock.seconds(partial(prefill, fresh(streams, length)))
            step_seconds = clock.seconds(lambda: decode(job.tokens)) / job.tokens
            title = f"{PROFILED_TOKENS} steps of {streams} streams after {length} tokens"
            kernels = clock.kernel_seconds(title, lambda: decode(PROFILED_TOKENS))
            say(
                streams=streams,
                length=length,
                rate=streams / step_seconds,
                prefill_rate=streams * length / prefill_seconds,
                busy=kernels / PROFILED_TOKENS / step_seconds,
            )


def infer_ours(job, clock):
    """Decoding finds its prompts in the prefix cache. What it computes again counts against it."""
    import headrace

    say(bytes_per_second=clock.bytes_per_second())
    torch.cuda.empty_cache()
    last = SimpleNamespace(prompts=[])

    def prefill(prompts):
        last.prompts = prompts
        llm.generate(prompts, max_tokens=1)

    def decode(tokens):
        answers = llm.generate(last.prompts, max_tokens=tokens, ignore_eos=True, temperature=0)
        if any(answer.prompt_tokens - answer.cached_tokens > 512 for answer in answers):
            say(faults=["a prompt was not cached"])

    room = [(streams, length + job.tokens + 32) for streams, length in job.points]
    sizes = {
        "max_length": max(length for _, length in room),
        "max_sequences": max(streams for streams, _ in room),
    }
    with headrace.LLM(job.model, **sizes, **job.options) as llm:
        print(json.dumps({"plan": llm.plan}), file=sys.stderr)
        say(faults=llm.plan["warnings"])
        time_points(job, clock, prefill, decode)


@torch.inference_mode()
def infer_peer(job, clock):
    """A bare greedy loop with SDPA, which spares it the checks of `generate`. Not compiled."""
    model = peer_model(job, clock).eval()
    last = SimpleNamespace()

    def forward(ids):
        output = model(ids, past_key_values=last.cache, use_cache=True, logits_to_keep=1)
        last.cache, last.ids = output.past_key_values, output.logits.argmax(-1)

    def prefill(prompts):
        last.cache = None
        forward(torch.tensor(prompts, device=clock.device))

    def decode(tokens):
        for _ in range(tokens):
            forward(last.ids)

    time_points(job, clock, prefill, decode)


if __name__ == "__main__":
    sides = {side.__name__: side for side in (train_ours, train_peer, infer_ours, infer_peer)}
    given = SimpleNamespace(**json.loads(sys.argv[2]))
    sides[sys.argv[1]](given, Clock(given))
    sys.stderr.flush()
    os._exit(0)  # A run may still be on its thread.
