"""Servers on loopback, and clients for them."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress


def headrace_command(model, *flags):
    return lambda port: [
        *(sys.executable, "-m", "headrace", "serve"),
        *map(str, (model, "--port", port, *flags)),
    ]


def get(port, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://127.0.0.1:{port}{path}").read().decode()


def metric(port, name):
    return float(re.search(rf"^headrace_{name}\S* (\S+)", get(port, "/metrics"), re.M)[1])


@contextmanager
def server(command_for):
    """Yields its port once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    with subprocess.Popen(command_for(port), stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    get(port, "/health")
                    break
                time.sleep(0.2)
            else:
                sys.exit(f"error: this did not start: {' '.join(map(str, process.args))}")
            yield port
        finally:
            process.terminate()


async def post(port, path, body, on_arrival=None):
    """Returns the status and all that follows it. Cancelling it drops the connection."""
    data = json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        writer.write(head.encode() + data)
        status = int((await reader.readline()).split()[1])
        pieces = []
        while piece := await reader.read(2**20):
            pieces.append(piece)
            if on_arrival:
                on_arrival((time.perf_counter(), piece))
        return status, b"".join(pieces).decode(errors="replace")
    finally:
        writer.close()


def complete_all(port, prompts, max_tokens):
    """Streams them all at once. Returns the seconds, and the tokens that the server counted."""
    body = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}

    async def run():
        return await asyncio.gather(
            *(post(port, "/v1/completions", body | {"prompt": prompt}) for prompt in prompts)
        )

    start = time.perf_counter()
    replies = asyncio.run(run())
    seconds = time.perf_counter() - start
    counts = [re.findall(r'"completion_tokens": ?(\d+)', text) for _, text in replies]
    if not all(counts):
        sys.exit(f"error: a request failed: {replies[counts.index([])][1][-400:]}")
    return seconds, sum(int(count[-1]) for count in counts)


def complete_in_lanes(port, prompts, max_tokens, lanes):
    """For llama.cpp. Each slot takes a run of neighbours in turn, so it finds their prefix cached.

    Returns the seconds, and the replies in order.
    """
    body = {"n_predict": max_tokens, "temperature": 0, "ignore_eos": True, "cache_prompt": True}

    async def lane(slot):
        own = prompts[len(prompts) * slot // lanes : len(prompts) * (slot + 1) // lanes]
        return [await post(port, "/completion", body | {"prompt": p, "id_slot": slot}) for p in own]

    async def run():
        return [reply for own in await asyncio.gather(*map(lane, range(lanes))) for reply in own]

    start = time.perf_counter()
    replies = asyncio.run(run())
    seconds = time.perf_counter() - start
    for status, text in replies:
        if status != 200:
            sys.exit(f"error: a request failed: {text[-400:]}")
    return seconds, [json.loads(text.partition("\r\n\r\n")[2]) for _, text in replies]
