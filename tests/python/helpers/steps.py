"""Trains with Headrace and with the reference, and compares their steps."""

import headrace
import pytest

from helpers import reference
from helpers.support import read_rows, write_rows

RECIPE = {
    "steps": 10,
    "batch_tokens": 200,
    "lr": 1e-3,
    "schedule": "cosine",
    "warmup": 2,
    "weight_decay": 0.1,
    "clip": 1.0,
}


def train_both(model, rows, tmp_path, recipe, **options):
    """Returns both sides' metrics, and the reference's trained model."""
    data = write_rows(tmp_path / "data.jsonl", rows)
    headrace.train(model, data, out=tmp_path / "run", no_shuffle=True, **recipe, **options)
    trained = reference.load(model)
    expected = reference.train(trained, rows, **recipe)
    return read_rows(tmp_path / "run" / "metrics.jsonl"), expected, trained


def column(metrics, key):
    return [line[key] for line in metrics]


def assert_same_steps(actual, expected):
    assert column(actual, "tokens") == column(expected, "tokens")
    assert column(actual, "learning_rate") == pytest.approx(column(expected, "learning_rate"))
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), abs=1e-4)
    assert column(actual, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)
