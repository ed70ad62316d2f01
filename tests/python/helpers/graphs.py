"""A generated graph whose labels follow from its edges, as files."""

import hashlib

import numpy as np

from helpers.support import read_rows


def write_table(path, header, rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header.split(","), *rows]))


def make_graph(folder, nodes=300, degree=6, width=12, relations=0):
    """Most edges join nodes of one class, and a node's own features say little."""
    dice = np.random.default_rng(0)
    folder.mkdir()
    classes = np.arange(nodes) % 3
    sources = np.repeat(np.arange(nodes), degree)
    targets = dice.integers(nodes // 3, size=len(sources)) * 3 + classes[sources]
    targets = np.where(dice.random(len(sources)) < 0.1, (targets + 1) % nodes, targets)
    if relations:
        types = dice.integers(relations, size=len(sources))
        rows = zip(sources, types, targets, strict=True)
        write_table(folder / "edges.csv", "source,relation,target", rows)
    else:
        write_table(folder / "edges.csv", "source,target", zip(sources, targets, strict=True))
    splits = ["train", "train", "valid", "test"]
    labels = [(node, classes[node], splits[node % 5]) for node in range(nodes) if node % 5 < 4]
    write_table(folder / "labels.csv", "node,label,split", labels)
    if width:
        features = dice.normal(size=(nodes, width)) + np.eye(3, width)[classes]
        np.save(folder / "features.npy", features.astype(np.float32))
    return folder


def graph_result(run, names=("predictions.csv", "embeddings.npy", "model/model.safetensors")):
    """All that must not depend on how a run got to its end."""
    keys = ("step", "loss", "grad_norm", "learning_rate", "labelled_nodes", "eval_loss")
    steps = [[line.get(key) for key in keys] for line in read_rows(run / "metrics.jsonl")]
    return steps, [hashlib.sha256((run / name).read_bytes()).hexdigest() for name in names]
