"""`headrace graph train`"""

import csv
import json
import shutil
import signal
import statistics
import tarfile

import headrace
import numpy as np
import pytest
import torch
from headrace import InputError
from helpers.graphs import graph_result, make_graph
from helpers.pyg_layers import RELATIONAL, PygLayer
from helpers.support import (
    STORED,
    read_rows,
    run_cli,
    run_json,
    running,
    smallest_budget,
    steps_done,
    wait_until,
)
from safetensors.torch import load_file


class PygNetwork(torch.nn.Module):
    """A saved model, rebuilt as docs/graphs.md describes it."""

    def __init__(self, model, graph):
        super().__init__()
        config = json.loads((model / "config.json").read_text())
        weights, hidden = load_file(model / "model.safetensors"), config["hidden"]

        def part(prefix):
            return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}

        table = torch.tensor(np.loadtxt(graph / "edges.csv", int, delimiter=",", skiprows=1))
        count = len(config["relations"]) if config["layer"] in RELATIONAL else 0
        types = table[:, 1] if count else table[:, 0] * 0
        edges = torch.stack([table[:, 0], table[:, -1], types])
        if not config["directed"]:
            edges = torch.cat([edges, torch.stack([edges[1], edges[0], types + count])], 1)
            count *= 2
        edges = edges.unique(dim=1)
        self.layers = torch.nn.ModuleList(
            PygLayer(config["layer"], hidden, hidden, count or 1, config["heads"]).take(
                part(f"layers.{index}.")
            )
            for index in range(config["layers"])
        )
        self.edges = self.layers[0].edges(edges[:2], edges[2])
        self.head = torch.nn.Linear(hidden, len(config["classes"]))
        self.head.load_state_dict(part("head."))
        if config["features"]:
            self.inputs = torch.tensor(np.load(graph / "features.npy"))
            self.encoder = torch.nn.Linear(config["features"], hidden)
            self.encoder.load_state_dict(part("encoder."))
        else:
            self.inputs = torch.nn.Parameter(torch.tensor(np.load(model / "inputs.npy")))
            self.encoder = torch.nn.Identity()

    def forward(self):
        x = self.encoder(self.inputs)
        for index, layer in enumerate(self.layers):
            x = layer(x.relu() if index else x, self.edges)
        return x, self.head(x)


def predictions_of(run):
    with (run / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("layer", "heads", "width", "directed"),
    [
        ("sage", 1, 12, False),
        ("gat", 2, 0, True),
        ("rgcn", 1, 0, False),
        ("rgat", 2, 12, True),
        ("hgt", 4, 12, False),
    ],
)
def test_it_learns_and_pyg_computes_its_outputs_from_its_model(
    layer, heads, width, directed, tmp_path
):
    graph, run = make_graph(tmp_path / "graph", width=width, relations=3), tmp_path / "run"
    options = {"layer": layer, "heads": heads, "directed": directed, "hidden": 16, "dropout": 0.1}
    summary = headrace.graph.train(graph, out=run, steps=100, batch_nodes=50, fanout=5, **options)
    embeddings, logits = PygNetwork(run / "model", graph)()
    assert np.allclose(np.load(run / "embeddings.npy"), embeddings.detach(), atol=1e-4)
    rows = predictions_of(run)
    assert [int(row["node"]) for row in rows] == list(range(300))
    assert [int(row["prediction"]) for row in rows] == logits.argmax(1).tolist()
    confidences = [float(row["confidence"]) for row in rows]
    assert np.allclose(confidences, logits.softmax(1).amax(1).detach(), atol=1e-4)
    tested = [row["prediction"] == row["label"] for row in rows if row["split"] == "test"]
    assert summary["test_accuracy"] == pytest.approx(statistics.mean(tested))
    assert summary["test_accuracy"] > 0.8


@pytest.mark.parametrize(("layer", "width"), [("sage", 12), ("rgcn", 0), ("hgt", 12)])
def test_ten_steps_follow_pyg_and_adamw(layer, width, tmp_path):
    graph = make_graph(tmp_path / "graph", nodes=90, width=width, relations=2)
    options = {"layer": layer, "hidden": 16, "dropout": 0, "schedule": "constant", "clip": 0.5}
    headrace.graph.train(graph, out=tmp_path / "start", steps=1, lr=0, **options)
    options |= {"steps": 10, "lr": 0.003, "weight_decay": 0.1, "l2": 0.01}
    headrace.graph.train(graph, out=tmp_path / "full", full_graph=True, **options)
    headrace.graph.train(graph, out=tmp_path / "all", fanout="all", **options)

    network = PygNetwork(tmp_path / "start/model", graph)
    groups = [{"params": [], "weight_decay": decay} for decay in (0.1, 0, 0.1)]
    for name, value in network.named_parameters():
        is_plain = any(word in name for word in ("bias", "skip", "p_rel"))
        groups[2 if name == "inputs" else is_plain]["params"].append(value)
    optimizer = torch.optim.AdamW(groups, lr=0.003)
    trained = torch.tensor([node for node in range(90) if node % 5 < 2])
    expected = []
    for step in range(1, 11):
        # Embeddings follow SparseAdam, which adds epsilon before it corrects the bias.
        optimizer.param_groups[2]["eps"] = 1e-8 / (1 - 0.999**step) ** 0.5
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network()[1][trained], trained % 3)
        loss.backward()
        expected += [loss.item(), torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5).item()]
        for name, value in network.named_parameters():
            if name in ("encoder.weight", "head.weight"):
                value.grad.add_(value.detach(), alpha=0.01)
        optimizer.step()
    for run in ("full", "all"):
        lines = read_rows(tmp_path / run / "metrics.jsonl")
        actual = [line[key] for line in lines for key in ("loss", "grad_norm")]
        assert actual == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize("width", [0, 12])
def test_the_valid_split_chooses_the_penalty_and_the_last_step(width, tmp_path, capsys):
    graph = make_graph(tmp_path / "graph", nodes=90, degree=2, width=width)

    def train(name, **more):
        summary = headrace.graph.train(graph, out=tmp_path / name, hidden=8, eval_every=10, **more)
        recipe = json.loads((tmp_path / name / "result.json").read_text())["recipe"]
        return summary, {key: recipe["options"][key] for key in ("l2", "lr")}

    def losses(name):
        lines = read_rows(tmp_path / name / "metrics.jsonl")
        return {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}

    summary, chosen = train("tuned")
    assert "the valid loss is lowest after step" in capsys.readouterr().err
    # It is the start of the whole run with those settings, and ends where that was best.
    train("whole", steps=200, **chosen)
    assert losses("tuned").items() <= losses("whole").items()
    assert summary["eval_loss"] == min(losses("tuned").values())
    train("usual", steps=200)
    assert summary["eval_loss"] <= min(losses("usual").values())

    before = graph_result(tmp_path / "tuned")
    shutil.rmtree(tmp_path / "tuned/model")
    assert train("tuned")[1] == chosen
    assert graph_result(tmp_path / "tuned") == before
    with pytest.raises(InputError, match="chosen on the valid split"):
        train("tuned", steps=summary["steps"], **chosen)
    assert train("given", l2=0.123, lr=0.02)[1] == {"l2": 0.123, "lr": 0.02}


@pytest.mark.parametrize("width", [0, 200])
def test_the_smallest_budget_holds_and_gives_the_same_bits(width, tmp_path):
    graph = make_graph(tmp_path / "graph", nodes=60_000, degree=2, width=width)
    job = ["graph", "train", graph, "--steps", 6, "--hidden", 96, "--fanout", "4,3"]
    job += ["--batch-nodes", 300, "--out"]
    budget = smallest_budget(*job, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    summary = run_json(*job, tmp_path / "tight", "--ram", f"{budget}MiB")
    plan = json.loads((tmp_path / "tight/plan.json").read_text())
    assert summary["peak_ram_bytes"] <= plan["ram_bytes"] <= budget * 2**20
    assert plan["placement"]["features" if width else "embeddings"]["disk_bytes"] > 0
    assert all(line["disk_read_bytes"] for line in read_rows(tmp_path / "tight/metrics.jsonl")[2:])
    run_json(*job, tmp_path / "roomy")
    assert graph_result(tmp_path / "tight") == graph_result(tmp_path / "roomy")


@pytest.fixture
def graph(tmp_path):
    return make_graph(tmp_path / "graph", width=0, relations=2)


def test_a_run_that_is_stopped_and_killed_ends_as_an_unbroken_one(graph, tmp_path):
    job = ["graph", "train", graph, "--steps", 600, "--batch-nodes", 40, "--hidden", 16]
    job += ["--eval-every", 7, "--save-every", 110, "--out"]
    run = tmp_path / "run"
    for steps, number, status in [(20, signal.SIGINT, 130), (250, signal.SIGKILL, -9)]:
        with running(*job, run) as process:
            wait_until(lambda steps=steps: steps_done(run) >= steps, process)
            process.send_signal(number)
            assert process.wait() == status
    newest = max((run / "checkpoints").glob("step-*[0-9]")) / "tensors.bin"
    newest.write_bytes(newest.read_bytes()[:-5000] + bytes(5000))
    resumed = run_cli(*job, run, "--retries", 1)
    assert "does not match its checksum" in resumed.stderr
    assert "resumed     after step" in resumed.stderr
    run_json(*job, tmp_path / "unbroken")
    assert graph_result(run) == graph_result(tmp_path / "unbroken")
    assert "finished already" in run_cli(*job, run).stderr


def test_a_changed_or_foreign_run_is_refused(graph, tiny, token_rows, tmp_path):
    run = tmp_path / "run"
    headrace.graph.train(graph, out=run, steps=3)
    with pytest.raises(InputError, match="--layer was rgcn, but is now gat"):
        headrace.graph.train(graph, out=run, steps=3, layer="gat")
    for use in (
        lambda: headrace.train(tiny, token_rows, out=run),
        lambda: headrace.export(run, out=tmp_path / "export"),
    ):
        with pytest.raises(InputError, match="this is of `headrace graph train`"):
            use()
    shutil.rmtree(run / "model")
    with (graph / "edges.csv").open("a") as file:
        file.write("0,1,1\n")
    with pytest.raises(InputError, match=r"cannot go on from step 3.*\n  The edges have changed"):
        headrace.graph.train(graph, out=run, steps=3)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/predictions.csv").write_text("mine")
    for out, message in [(tmp_path / "mine", "so it is kept"), (graph, "never written")]:
        with pytest.raises(InputError, match=message):
            headrace.graph.train(graph, out=out)


def test_a_stored_checkpoint_still_resumes(tmp_path):
    with tarfile.open(STORED / "graph-v2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = tmp_path / "run"
    before = read_rows(run / "metrics.jsonl")
    headrace.graph.train(
        tmp_path / "graph", out=run, steps=6, hidden=4, batch_nodes=8, layer="rgat"
    )
    after = read_rows(run / "metrics.jsonl")
    assert after[:4] == before[:4]
    assert [line["loss"] for line in after] == pytest.approx(
        [line["loss"] for line in before], 1e-4
    )


def test_the_command_has_a_usual_folder_and_its_run_a_report(graph, tmp_path):
    result = run_cli("graph", "train", graph, "--steps", 4, "--trace", "t.json", cwd=tmp_path)
    assert "300 nodes, 1,800 edges, 2 relations" in result.stderr
    run = tmp_path / "runs/graph"
    keys = {
        "step",
        "loss",
        "grad_norm",
        "learning_rate",
        "labelled_nodes",
        "seconds",
        "wait_seconds",
    }
    assert keys | {"peak_ram_bytes"} <= read_rows(run / "metrics.jsonl")[0].keys()
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {"sample", "gather", "forward"} <= {event["name"] for event in events}
    figures = run_json("report", run)
    page = (run / "report.html").read_text()
    assert f"{figures['test_accuracy']:.1%}" in page
    assert "tokens" not in page.lower()
