"""Seeded random requests, grammars and rows of data, a third each, against a tiny model.

    python benchmarks/fuzz.py --count 100000 --seed 0

Each case is a valid input with a few random changes. It exits with 1 after a crash, a 5xx, an
exception other than InputError, or a peak past --ram. `--case N` prints one case.
"""

import argparse
import collections
import contextlib
import copy
import csv
import http.client
import io
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from importlib.resources import files
from pathlib import Path

import numpy as np
from headrace import InputError
from headrace.data.examples import ExampleReader
from headrace.data.forms import KNOWN_COLUMNS
from headrace.hub import ModelSource
from headrace.options.training import Examples
from headrace.server.requests import KNOWN_FIELDS
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

# TRL's, one for each form of calls. Each gets a server in turn.
TEMPLATES = ("qwen3", "qwen3_5_think", "gemma4_v10", "gptoss", "llama3_1", "mistral_medium_3_5")
RAM_BYTES = 600 * 2**20
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MARKER = r'<\|[\w"]+\|?>|<\w+\|>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]+\]'

WORDS = ["river", " ", "\n", "河", "🌊", "\x00", "\ud83c", "\U0010fff0", "\U0010fff4", '"', "\\"]
WORDS += ["<|im_end|>", "<|end|>", '<|"|>', "<think>", "</think>", "<tool_call>", "{{ 1 }}", "{}"]
LEAVES = [None, True, False, 0, 1, -1, 2, 0.5, 300, 2**31, 2**64, 10**400, 1e308, -1e-320, "", []]
LEAVES += [{}, [[]], [None], "auto", "none", "function", "text", "user", "assistant", "tool", "#"]
SCHEMA_KEYS = """type properties required items prefixItems enum const anyOf oneOf allOf not $ref
    $defs minLength maxLength minItems maxItems minimum maximum multipleOf pattern format
    uniqueItems propertyNames patternProperties additionalProperties minProperties
    x-guidance""".split()  # noqa: SIM905
PART_KEYS = """role content name type text function arguments tool_calls tool_call_id id weight
    strict reasoning_content parameters from value schema enable_thinking""".split()  # noqa: SIM905
KEYS = [sorted(KNOWN_FIELDS), sorted(KNOWN_COLUMNS), SCHEMA_KEYS, PART_KEYS]
SETTINGS = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 3,
    "min_p": 0.1,
    "repetition_penalty": 1.2,
    "presence_penalty": 1,
    "seed": 7,
    "n": 2,
    "stop": ["a", "<|im_end|>"],
    "logit_bias": {"5": 9},
    "suppress_tokens": [6],
    "stop_token_ids": [7],
    "ignore_eos": True,
    "skip_special_tokens": False,
    "stream": True,
    "stream_options": {"include_usage": True},
    "logprobs": 1,
    "cache_salt": "mine",
    "user": "someone",
}


def text(draw):
    return "".join(draw.choices(WORDS if draw.random() < 0.2 else WORDS[:5], k=draw.randint(1, 4)))


def junk(draw, depth=0):
    chance = draw.random()
    if chance < 0.6 or depth > 1:
        return copy.deepcopy(draw.choice(LEAVES)) if chance < 0.45 else text(draw)
    if chance < 0.61:
        depth = draw.choice([30, 190, 400])
        return json.loads(
            draw.choice(["[" * depth + "]" * depth, '{"a":' * depth + "1" + "}" * depth])
        )
    if chance < 0.8:
        return [junk(draw, depth + 1) for _ in range(draw.randrange(4))]
    return {draw.choice(draw.choice(KEYS)): junk(draw, depth + 1) for _ in range(draw.randrange(3))}


def changed(draw, value, keys):
    """With up to three values replaced, dropped or added, anywhere in it."""
    value = copy.deepcopy(value)
    for _ in range(draw.choice([0, 1, 1, 2, 3])):
        holders = [value]
        for holder in holders:
            items = holder.values() if isinstance(holder, dict) else holder
            holders += [item for item in items if isinstance(item, dict | list)]
        holder, chance = draw.choice(holders), draw.random()
        places = list(holder) if isinstance(holder, dict) else range(len(holder))
        if places and chance < 0.5:
            holder[draw.choice(places)] = junk(draw)
        elif places and chance < 0.7:
            del holder[draw.choice(places)]
        elif isinstance(holder, dict):
            holder[draw.choice(keys if holder is value else draw.choice(KEYS[2:]))] = junk(draw)
        else:
            holder.append(draw.choice([*holder, junk(draw)]))
            value = json.loads(json.dumps(value))  # Nothing is held twice.
    return value


def damaged(draw, data, chance):
    if draw.random() >= chance or not data:
        return data
    at = draw.randrange(len(data))
    piece = draw.choice('\0"\\{}[](),|*/\n')
    piece = piece if isinstance(data, str) else draw.choice([piece.encode(), b"\xff", b"\xef\xbb"])
    return data[:at] + draw.choice([piece, piece + data[at:], data[at + 1 :], data[at // 2 :]])


def number(draw):
    return draw.choice([99, 1000, 2**31]) if draw.random() < 0.02 else draw.randrange(5)


def regex(draw, depth=0):
    if depth > 2 or draw.random() < 0.3:
        return draw.choice(["a", "河", ".", "[a-z]", r"\d", r"\w", r"[^\n]", "(?i:k)", "$", ""])
    a, b, low = regex(draw, depth + 1), regex(draw, depth + 1), number(draw)
    repeats = f"({a}){{{low},{low + number(draw)}}}"
    return draw.choice([a + b, f"({a}|{b})", f"({a})*", f"({a})?{b}", repeats, f"({a}){{{low}}}"])


def schema(draw, depth=0):
    if depth > 2 or (depth and draw.random() < 0.4):
        return draw.choice(
            [
                {"type": draw.choice(["string", "integer", "number", "boolean", "null"])},
                {"type": "string", "minLength": number(draw), "maxLength": 4 + number(draw)},
                {"type": "string", "pattern": regex(draw, 1)},
                {"type": "string", "format": draw.choice(["date", "uuid", "path"])},
                {"type": "number", "minimum": -number(draw), "multipleOf": 0.5 + number(draw)},
                {"enum": [text(draw), 1, None]},
                {"$ref": draw.choice(["#", "#/properties/a"])},
            ]
        )
    parts = [schema(draw, depth + 1) for _ in range(draw.randint(1, 2))]
    fields = {"type": "object", "properties": dict(zip("ab", parts, strict=False))}
    others = [
        {"type": "array", "items": parts[0], "minItems": number(draw)},
        {draw.choice(["anyOf", "oneOf", "allOf"]): parts},
        {"type": "object", "propertyNames": {"enum": ["x"]}, "additionalProperties": parts[0]},
    ]
    return draw.choice([fields, fields | {"required": ["a"]}, *(others if depth else [])])


def rules(draw, is_lark):
    names = ["start" if is_lark else "root", "a", "b"]

    def body(depth, rest):
        if depth > 1 or draw.random() < 0.3:
            leaves = [f"/{regex(draw, 2)}x/", "<[5]>", f"%json {json.dumps(schema(draw, 3))}"]
            return draw.choice(['"a"', '"河"', *rest, *(leaves if is_lark else ["[a-z]", "[^a]"])])
        a, b = body(depth + 1, rest), body(depth + 1, names)
        return draw.choice([f"{a} {b}", f"({a} | {b})", f"({a})*", f"({a}){{{number(draw)}}}"])

    sign = ":" if is_lark else " ::="
    return "\n".join(f"{name}{sign} {body(0, names[i + 1 :])}" for i, name in enumerate(names))


def extreme(draw):
    """Deep, long or wide, up to far past the limits."""
    n = draw.choice([30, 300, 3000])
    chain = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(n)} | {f"d{n}": {}}
    doubling = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(n)}
    lark = "".join(f"T{i}: T{i + 1} T{i + 1}\n" for i in range(n)) + f'T{n}: "a"\nstart: T0'
    return draw.choice(
        [
            {"json_schema": {"$defs": chain, "$ref": "#/$defs/d0"}},
            {"json_schema": {"$defs": chain | doubling, "$ref": "#/$defs/d0"}},
            {"json_schema": {"enum": [*range(10 * n)]}},
            {"json_schema": {"type": "array", "minItems": n**3, "items": {"const": 1}}},
            {"choice": [f"{i}" for i in range(10 * n)]},
            {"regex": f"(a{{{n}}}){{{n}}}"},
            {"regex": f"[xy]((a{{{n}}}){{{n}}}){{{n}}}"},
            {"regex": "(" * n + "a" + ")*" * n},
            {"regex": f"(.*a.{{{n}}}){{9}}"},
            {"grammar": lark},
            {"grammar": lark.lower()},
            {"grammar": "start: " + "(" * n + '"a"' + ")" * n},
            {"grammar": "root ::= " + "(" * n + '"a"' + ")+" * n},
        ]
    )


def tools(draw, is_rich):
    def one(name):
        parameters = schema(draw) if is_rich else {"type": "object", "properties": {}}
        function = {"name": name, "description": "A tool.", "parameters": parameters}
        return {"type": "function", "function": function | {"strict": draw.random() < 0.3}}

    return [one(name) for name in "fg"[: draw.randint(1, 2)]]


def chat(draw):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    user = {"role": "user", "content": draw.choice([text(draw), [{"type": "text", "text": "Hi"}]])}
    answer = {"role": "assistant", "content": text(draw), "reasoning_content": text(draw)}
    result = {"role": "tool", "tool_call_id": "1", "content": text(draw)}
    system, calling = {"role": "system", "content": text(draw)}, answer | {"tool_calls": [call]}
    earlier = draw.choice([[], [], [system], [user, answer], [user, calling, result, answer]])
    return json.loads(json.dumps([*earlier, user])), answer


def request_case(draw):
    body = dict(draw.sample(sorted(SETTINGS.items()), draw.randrange(4))) | {"max_tokens": 2}
    path = draw.choice([CHAT, CHAT, CHAT, TEXT, TEXT, "/tokenize", "/detokenize"])
    if path == "/detokenize":
        body = {"tokens": [5, 6]}
    elif path == TEXT or (path != CHAT and draw.random() < 0.5):
        prompt = draw.choice([text(draw), [5, 6], [text(draw), "b"], [[5], [6]]])
        body |= {"prompt": prompt, "echo": draw.random() < 0.2}
    else:
        more = [{}, {"reasoning_effort": "low"}, {"chat_template_kwargs": {"enable_thinking": 0}}]
        body |= {"messages": chat(draw)[0]} | draw.choice([*more, {"tools": tools(draw, False)}])
    return path, changed(draw, body, KEYS[0])


def grammar_case(draw):
    named = {"type": "function", "function": {"name": "f"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    own = {"name": "s", "schema": schema(draw), "strict": draw.random() < 0.5}
    formatted = {"response_format": {"type": "json_schema", "json_schema": own}}
    calling = {"tool_choice": draw.choice(["auto", "required", "none", named, allowed])}
    makers = [
        lambda: changed(draw, formatted, KEYS[0]),
        lambda: {"json_schema": changed(draw, own["schema"], SCHEMA_KEYS)},
        lambda: {"regex": damaged(draw, regex(draw), 0.2)},
        lambda: {"choice": [text(draw) for _ in range(draw.randrange(4))]},
        lambda: {"grammar": damaged(draw, rules(draw, draw.random() < 0.6), 0.2)},
        lambda: (
            changed(draw, calling | {"tools": tools(draw, True)}, KEYS[0])
            | draw.choice([{}, formatted, {"parallel_tool_calls": False}])
        ),
    ]
    body = extreme(draw) if draw.random() < 0.002 else draw.choice(makers)()
    if "tools" in body or draw.random() < 0.3:
        return CHAT, body | {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 2}
    return TEXT, body | {"prompt": "Go", "max_tokens": 3}


def row_case(draw):
    messages, answer = chat(draw)
    turns = [{"from": "human", "value": text(draw)}, {"from": "gpt", "value": text(draw)}]
    row = draw.choice(
        [
            {"messages": [*messages, answer]},
            {"messages": [*messages, answer], "tools": tools(draw, False)},
            {"conversations": turns, "system": text(draw)},
            {"prompt": messages, "chosen": [answer], "rejected": [answer | {"content": "No"}]},
            {"prompt": text(draw), "completion": text(draw)},
            {
                "instruction": text(draw),
                "input": "a",
                "output": text(draw),
                "history": [["a", "b"]],
            },
            {"text": text(draw)},
            {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
        ]
    )
    row, suffix = changed(draw, row, KEYS[1]), draw.choice([".jsonl"] * 4 + [".json", ".csv"])
    if suffix != ".csv":
        return suffix, json.dumps([row] if suffix == ".json" else row) + "\n"
    cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
    csv.writer(table := io.StringIO()).writerows(
        [[c.replace("\0", "") for c in line] for line in (row, cells)]
    )
    return suffix, table.getvalue()


def case_of(seed, index):
    """Its kind, its route or its file's suffix, and its bytes."""
    draw = random.Random(f"{seed} {index}")
    kind, make = [("request", request_case), ("grammar", grammar_case), ("row", row_case)][
        index % 3
    ]
    where, value = make(draw)
    data = (value if kind == "row" else json.dumps(value)).encode(errors="surrogatepass")
    return kind, where, damaged(draw, data, 0.03)


def save_model(folder, template):
    """One random layer, and a tokenizer that has the template's markers."""
    source = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([source], trainer)
    tokenizer.add_special_tokens(["<|eos|>", *sorted(set(re.findall(MARKER, source)))])
    size, width, draw = tokenizer.get_vocab_size(), 32, np.random.default_rng(0)
    shapes = {f"layers.0.self_attn.{name}_proj": (width, width) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
    shapes |= {f"layers.0.{name}_layernorm": (width,) for name in ("input", "post_attention")}
    shapes |= {"norm": (width,), "embed_tokens": (size, width)}
    weights = {f"model.{k}.weight": draw.normal(0, 0.3, v).astype("f4") for k, v in shapes.items()}
    config = {"model_type": "llama", "vocab_size": size, "max_position_embeddings": 1024}
    config |= {"hidden_size": width, "intermediate_size": width, "tie_word_embeddings": True}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config |= {"eos_token_id": tokenizer.token_to_id("<|eos|>")}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(source)
    return folder


def kilobytes(path, name):
    with contextlib.suppress(OSError, TypeError):  # The process may have ended.
        return int(re.search(rf"^{name}:\s*(\d+)", Path(path).read_text(), re.MULTILINE)[1])
    return 0


def helpers_of(server):
    """Each child leads a session, which its own children are in."""
    families = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            fields = (path / "stat").read_text().rpartition(")")[2].split()
            families[path.name] = fields[1], fields[3]
    children = {pid for pid, (parent, _) in families.items() if parent == str(server)}
    return [pid for pid, (_, session) in families.items() if session in children]


class Server:
    """Its peak is that of its own process, and the largest sample of its helpers."""

    def __init__(self, model, log):
        flags = f"--port 0 --json --threads 1 --precision fp32 --ram {RAM_BYTES}".split()
        command = [sys.executable, "-m", "headrace", "serve", model, *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
        url = json.loads(self.process.stdout.readline())["url"]
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
        self._helpers_kilobytes = 0
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self):
        while self.process.returncode is None:
            helpers = helpers_of(self.process.pid)
            now = sum(kilobytes(f"/proc/{pid}/smaps_rollup", "Pss") for pid in helpers)
            self._helpers_kilobytes = max(self._helpers_kilobytes, now)
            time.sleep(0.1)

    def ask(self, path, body):
        """The outcome, and the fault if it is one."""
        try:
            self._connection.request("POST", path, body, {"Content-Type": "application/json"})
            response = self._connection.getresponse()
            answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            return "no answer", repr(error)
        is_fault = response.status >= 500 or b'"server_error"' in answer
        return response.status, answer.decode() if is_fault else None

    def close(self):
        own = kilobytes(f"/proc/{self.process.pid}/status", "VmHWM")
        self._connection.close()
        self.process.terminate()
        self.process.communicate()
        return 1024 * (own + self._helpers_kilobytes)


def read_row(reader, path, data):
    path.write_bytes(data)
    try:
        list(reader.read([path]))
    except InputError:
        return "refused", None
    except Exception:
        return "exception", traceback.format_exc(-3)
    return "read", None


def fuzz(folder, count, seed, templates=TEMPLATES):
    """The outcomes by kind, the faults by case, and the largest peak of a server."""
    outcomes, faults, peak_bytes = collections.Counter(), {}, 0
    for part, template in enumerate(templates):
        model = save_model(folder / template, template)
        choices = [{}, {}, {"split_turns": True}, {"objective": "dpo"}]
        readers = [ExampleReader(ModelSource(model), Examples(**own)) for own in choices]
        with (folder / f"{template}.log").open("w+") as log:
            server = Server(model, log)
            try:
                for index in range(*(count * at // len(templates) for at in (part, part + 1))):
                    kind, where, data = case_of(seed, index)
                    if kind == "row":
                        outcome, fault = read_row(readers[index % 4], folder / f"rows{where}", data)
                    else:
                        outcome, fault = server.ask(where, data)
                    outcomes[f"{kind} {outcome}"] += 1
                    if fault:
                        faults[f"case {index}, {template}"] = fault
                    if server.process.poll() is not None:
                        break
            finally:
                peak_bytes = max(peak_bytes, server.close())
            log.seek(0)
            if "Traceback" in (said := log.read()) or server.process.returncode:
                faults[template] = f"exit status {server.process.returncode}\n{said[-3000:]}"
    return outcomes, faults, peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="print this case, and run none")
    options = parser.parse_args()
    if options.case is not None:
        return print(*case_of(options.seed, options.case))
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        outcomes, faults, peak_bytes = fuzz(Path(folder), options.count, options.seed)
    for place, fault in faults.items():
        print(f"{place}: {fault}")
    for outcome, times in sorted(outcomes.items()):
        print(f"{outcome:20}{times:8,}")
    reading_bytes = 1024 * kilobytes("/proc/self/status", "VmHWM")
    print(f"{len(faults)} faults in {outcomes.total():,} cases, {time.monotonic() - start:.0f} s")
    peaks = f"{peak_bytes >> 20} MiB serving and {reading_bytes >> 20} MiB reading rows"
    print(f"peaks of {peaks}, of {RAM_BYTES >> 20} MiB")
    return int(bool(faults) or max(peak_bytes, reading_bytes) > RAM_BYTES)


if __name__ == "__main__":
    sys.exit(main())
