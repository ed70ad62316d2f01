"""Many clients on one server on loopback, a third of which leave at random moments."""

import argparse
import asyncio
import collections
import random
import sys
import tempfile
import time

from http_load import headrace_command, metric, post, server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RAM_BYTES = 2**30
WORDS = "river mill wheel water weir sluice stone flour แม่น้ำ 河水 🌊".split()  # noqa: SIM905
EXTRAS = [
    {},
    {"n": 2},
    {"logprobs": True, "top_logprobs": 5},
    {"guided_regex": "[a-z ]{9,40}"},
    {"response_format": {"type": "json_object"}},
    {"stop": ["e "], "top_p": 0.9},
    {"top_p": 9},
]


async def client(port, number, end, outcomes):
    draw = random.Random(number)
    while time.monotonic() < end:
        topic = " ".join(random.Random(draw.randrange(30)).choices(WORDS, k=60))
        question = " ".join(draw.choices(WORDS, k=draw.randint(1, 12)))
        messages = [{"role": "system", "content": topic}, {"role": "user", "content": question}]
        body = {"messages": messages, "max_tokens": draw.randint(1, 48)} | draw.choice(EXTRAS)
        asking = post(port, "/v1/chat/completions", body | {"stream": draw.random() < 0.5})
        try:
            status, text = await asyncio.wait_for(
                asking, draw.uniform(0, 30) if number % 3 == 0 else None
            )
        except asyncio.TimeoutError:
            outcomes["left"] += 1
            continue
        outcomes[500 if 'data: {"error"' in text else status] += 1


async def crowd(port, options):
    outcomes, end = collections.Counter(), time.monotonic() + options.seconds
    await asyncio.gather(*(client(port, i, end, outcomes) for i in range(options.clients)))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="build") as cache:
        flags = ["--ram", RAM_BYTES, "--kv-dir", cache, "--kv-size", "256MiB"]
        with server(headrace_command(MODEL, *flags)) as port:
            outcomes = asyncio.run(crowd(port, options))
            time.sleep(5)
            names = "num_preemptions_total prefix_cache_hits_total prefix_cache_queries_total"
            names += " kv_loaded_bytes_total generation_tokens_total"
            print(dict(outcomes), {name: metric(port, name) for name in names.split()})
            busy = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
            peak = metric(port, "peak_ram_bytes")
            checks = {
                "no 5xx": set(outcomes) <= {200, 400, 429, "left"} and outcomes[200] > 0,
                "no block or request is left": not any(metric(port, name) for name in busy),
                f"{peak / 2**20:.0f} MiB is within --ram 1GiB": peak <= RAM_BYTES,
            }
    for text, holds in checks.items():
        print(f"{text}: {'met' if holds else 'MISSED'}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
