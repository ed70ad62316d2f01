"""Prompts of chat, maths and editing. Those for tuning and those for measuring share none."""

import ast
import json
import random
import sysconfig
from pathlib import Path

KINDS = ["chat", "maths", "editing"]


def _chats(data):
    tasks = json.loads((data / "finetune" / "alpaca_seed_tasks.json").read_text())
    return [own["instruction"] for own in tasks if not own["input"] and len(own["output"]) > 300]


def _sums(data):
    lines = (data / "eval" / "gsm8k_test.jsonl").read_text().splitlines()
    return [json.loads(line)["question"] for line in lines]


def _misspelt(text, draw):
    words = text.split()
    long_ones = [at for at, word in enumerate(words) if len(word) > 5 and word.islower()]
    for at in draw.sample(long_ones, min(len(long_ones), 4)):
        words[at] = words[at][:2] + words[at][3] + words[at][2] + words[at][4:]
    return " ".join(words)


def _prose_edits(data):
    lines = (data / "finetune" / "summarise_scitldr.jsonl").read_text().splitlines()
    texts = (" ".join(json.loads(line)["source"][:4]) for line in lines)
    ask, draw = "Correct the spelling in this text, and repeat all of it:\n\n", random.Random(0)
    return [ask + _misspelt(text, draw) for text in texts if 450 < len(text) < 750]


def _code_edits():
    """Of functions in Python's own library."""
    edits = []
    for name in ("calendar", "colorsys", "heapq", "statistics", "shutil", "pydoc", "inspect"):
        source = Path(sysconfig.get_path("stdlib"), f"{name}.py").read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef) and node.args.args:
                code, old = ast.get_source_segment(source, node), node.args.args[0].arg
                ask = f"Rename `{old}` to `subject` in this function, and show all of it:"
                edits += [f"{ask}\n\n```python\n{code}\n```"] * (350 < len(code) < 700)
    return edits


def prompts_of(data, count, for_tuning):
    """By kind, a third of them each."""

    def some(prompts, wanted):
        return random.Random(0).sample(prompts[for_tuning::2], wanted)

    each = count // len(KINDS)
    edits = some(_prose_edits(data), each - each // 2) + some(_code_edits(), each // 2)
    return {"chat": some(_chats(data), each), "maths": some(_sums(data), each), "editing": edits}
