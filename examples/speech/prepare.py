"""Makes the rows of the three stages from a manifest of recordings.

Each line of the manifest has `audio` and `text`, and any of the attributes in requests.json.
"""

import argparse
import json
import random
from pathlib import Path

REQUESTS = json.loads(Path(__file__).with_name("requests.json").read_text())
TEXT_REQUESTS = 600
# For each clip, the rows of stage 3 that ask for an attribute alone. Whisper's encoder keeps little
# of the voice, and with fewer the transcripts' gradient drowns the one that brings it out.
ATTRIBUTE_ROWS = 3


def read_clips(manifest):
    clips = [json.loads(line) for line in manifest.read_text().splitlines() if line.strip()]
    return [clip | {"audio": str((manifest.parent / clip["audio"]).resolve())} for clip in clips]


def tasks_of(clip):
    """A task is the keys that its answer gives: the transcript, an attribute, or both."""
    attributes = [key for key in REQUESTS if key != "text" and clip.get(key)]
    return [("text",), *((key,) for key in attributes), *(("text", key) for key in attributes)]


def tags(task):
    return "".join(f"<{key}>" for key in task)


def answer(clip, task):
    return " | ".join(str(clip[key]).lower() for key in task)


def request(task, draw, split="train"):
    return " ".join(draw.choice(REQUESTS[key][split]) for key in draw.sample(task, len(task)))


def tagged(clip, task):
    return {"audio": clip["audio"], "prompt": tags(task), "completion": answer(clip, task)}


def free_form(clip, task, draw, split="train"):
    reply = f"{tags(task)} {answer(clip, task)}"
    return {"audio": clip["audio"], "prompt": request(task, draw, split), "completion": reply}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prepare(manifest, out):
    clips, draw = read_clips(manifest), random.Random(0)
    # Transcribing is the hard part, so each clip teaches it. Some also teach an attribute alone.
    first, last = [], []
    for clip in clips:
        spoken = [(clip, task) for task in tasks_of(clip) if "text" in task]
        alone = [(clip, task) for task in tasks_of(clip) if "text" not in task]
        first.append(draw.choice(spoken))
        last.append(first[-1])
        if alone:
            first += draw.choices(alone, k=int(draw.random() < 1 / 3))
            last += draw.choices(alone, k=ATTRIBUTE_ROWS)
    asked = draw.choices([task for clip in clips for task in tasks_of(clip)], k=TEXT_REQUESTS)
    stages = {
        "1-tagged": [tagged(*job) for job in first],
        "2-requests": [{"prompt": request(task, draw), "completion": tags(task)} for task in asked],
        "3-free-form": [free_form(*job, draw) for job in last],
    }
    out.mkdir(parents=True, exist_ok=True)
    return {name: write_rows(out / f"{name}.jsonl", rows) for name, rows in stages.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/speech/data"))
    print(*prepare(**vars(parser.parse_args())).values(), sep="\n")
