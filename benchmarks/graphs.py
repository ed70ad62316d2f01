"""A training step of one relational layer on a real graph: ours, PyG's, and one in plain ATen.

A step is the layer over all edges, a cross-entropy loss, the gradients of the weights and of the
nodes' embeddings, and fused Adam. Each contender has a process of its own, and they take their
steps in turns. Memory is how far the process grows from before it is given the graph.
"""

import argparse
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

WIDTH = 64
# A step that takes longer is timed once. One of PyG's HGTConv takes minutes.
SLOW_SECONDS = 30
# A contender that holds more takes its steps at once and leaves, as several would not fit.
HEAVY_BYTES = 2**32
# Otherwise glibc maps each large temporary afresh, and a peer spends much time on page faults.
KEEP_FREED_MEMORY = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**35))
KEEPING = ", keeping freed memory"
OURS = {
    "headrace": {},
    "no passes": {"compact": False, "reorder": False},
    "compaction alone": {"reorder": False},
    "reordering alone": {"compact": False},
}


def status_bytes(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def sorted_segments(kind, edge_index, edge_type, nodes, heads):
    """The edges are sorted by relation once, and each relation is then one product."""
    import torch
    from torch.nn import Linear, Parameter, functional

    edge_type, order = edge_type.sort(stable=True)
    (source, target), sizes = edge_index[:, order], edge_type.bincount().tolist()
    _, pairs, counts = (target * len(sizes) + edge_type).unique(False, True, True)
    share, width = (1 / counts[pairs]).unsqueeze(1), WIDTH // heads

    def typed(rows, ends, weights):
        parts = zip(rows.index_select(0, ends).split(sizes), weights.unbind(), strict=True)
        if weights.dim() == 3:
            return torch.cat([part @ matrix for part, matrix in parts])
        by_head = [part.view(-1, heads, width).transpose(0, 1) @ stack for part, stack in parts]
        return torch.cat([part.transpose(0, 1) for part in by_head])

    def summed(rows):
        return rows.new_zeros(nodes, rows.size(1)).index_add_(0, target, rows)

    def attended(scores, values):
        most = scores.new_zeros(nodes, heads).scatter_reduce_(
            0, target.unsqueeze(1).expand_as(scores), scores.detach(), "amax", include_self=False
        )
        weights = (scores - most.index_select(0, target)).exp()
        weights = weights / summed(weights).index_select(0, target)
        return summed((weights.unsqueeze(2) * values.view(-1, heads, width)).flatten(1))

    def matrices(*shape):
        return Parameter(torch.randn(*shape) / shape[-2] ** 0.5)

    own = torch.nn.Module()
    if kind == "hgt":
        own.k, own.q, own.v, own.out = (Linear(WIDTH, WIDTH) for _ in range(4))
        own.k_rel, own.v_rel = (matrices(len(sizes), heads, width, width) for _ in range(2))
        own.p_rel, own.skip = Parameter(torch.ones(len(sizes), heads, 1, 1)), matrices(1, 1)
    else:
        own.weight, own.bias = matrices(len(sizes), WIDTH, WIDTH), matrices(1, WIDTH)
        own.root, own.k, own.q = (matrices(WIDTH, out) for out in (WIDTH, heads, heads))

    def rgcn(x):
        return summed(typed(x, source, own.weight) * share) + x @ own.root + own.bias

    def rgat(x):
        messages = typed(x, source, own.weight)
        scores = messages @ own.k + typed(x, target, own.weight) @ own.q
        return attended(functional.leaky_relu(scores, 0.2), messages) + own.bias

    def hgt(x):
        keys = typed(own.k(x), source, own.k_rel * own.p_rel / width**0.5)
        scores = (keys * own.q(x).index_select(0, target).view_as(keys)).sum(2)
        out = own.out(functional.gelu(attended(scores, typed(own.v(x), source, own.v_rel))))
        return x.lerp(out, own.skip.sigmoid())

    return own, {"rgcn": rgcn, "rgat": rgat, "hgt": hgt}[kind]


def make_contender(name, kind, edge_index, edge_type, nodes, heads):
    """Returns a module, and a function from the embeddings to the layer's output."""
    relations = int(edge_type.max()) + 1
    if name == "plain ATen":
        return sorted_segments(kind, edge_index, edge_type, nodes, heads)
    if name in OURS:
        from headrace.graph import Edges, Layer

        layer = Layer(kind, WIDTH, WIDTH, relations=relations, heads=heads, **OURS[name])
        edges = Edges(edge_index, edge_type, nodes=nodes)
        return layer, lambda x: layer(x, edges)
    import torch_geometric
    from helpers.pyg_layers import PygLayer

    layer = PygLayer(kind, WIDTH, WIDTH, relations, heads)
    if torch_geometric.typing.WITH_SEGMM:
        torch_geometric.backend.use_segment_matmul = layer.conv.is_sorted = True
    edge_type, order = edge_type.sort(stable=True)
    edges = layer.edges(edge_index[:, order], edge_type)
    return layer, lambda x: layer(x, edges)


def serve_steps(name, kind, options):
    """Takes a step for each line that it reads, and prints its time and the memory so far."""
    import numpy as np
    import torch

    sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
    table = torch.tensor(np.loadtxt(options.edges, int, delimiter=",", skiprows=1))
    edge_index, edge_type = table[:, ::2].t().contiguous(), table[:, 1].contiguous()
    nodes, heads = int(edge_index.max()) + 1, 1 if kind == "rgcn" else options.heads

    def prepare(edge_index, edge_type, nodes):
        module, forward = make_contender(name, kind, edge_index, edge_type, nodes, heads)
        x, labels = torch.randn(nodes, WIDTH, requires_grad=True), torch.randint(WIDTH, (nodes,))
        optimizer = torch.optim.Adam([x, *module.parameters()], fused=True)

        def step():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(forward(x), labels).backward()
            optimizer.step()

        return step

    prepare(torch.tensor([[0, 1], [1, 0]]), torch.tensor([0, 1]), 2)()  # Loads the libraries.
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    step = prepare(edge_index, edge_type, nodes)
    for _ in sys.stdin:
        start = time.perf_counter()
        step()
        print(time.perf_counter() - start, status_bytes("VmHWM") - before, flush=True)


def take_step(child):
    """Its seconds and bytes, which are infinite if the system has killed it for lack of memory."""
    if child.poll() is None:
        child.stdin.write("\n")
        if line := child.stdout.readline():
            return tuple(map(float, line.split()))
    if child.wait() != -signal.SIGKILL:
        sys.exit(f"error: {child.args[-2]} failed")
    return math.inf, math.inf


def compare(kind, options):
    pythons = dict.fromkeys([*OURS, "plain ATen"], sys.executable)
    if not options.no_pyg:
        pythons["PyG"] = sys.executable
    if options.pyg_python:
        pythons["PyG with pyg-lib"] = options.pyg_python
    pythons |= {name + KEEPING: python for name, python in pythons.items() if name not in OURS}
    seconds, memory = {name: [] for name in pythons}, {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        children = {}
        for turn in range(options.turns + 1):
            for name, python in pythons.items():
                if name not in children:
                    words = [python, __file__, *sys.argv[1:], "--serve", name.split(",")[0], kind]
                    env = os.environ | (KEEP_FREED_MEMORY if name.endswith(KEEPING) else {})
                    children[name] = stack.enter_context(subprocess.Popen(words, env=env, **pipes))
                if children[name].stdin.closed:
                    continue
                time.sleep(0.05)  # The last one's threads spin for a while.
                start, own = time.monotonic(), []
                while time.monotonic() < start + 0.5:
                    own.append(take_step(children[name]))
                taken, memory[name] = own[-1]
                is_heavy = memory[name] > HEAVY_BYTES
                if is_heavy and taken < SLOW_SECONDS:
                    own += [take_step(children[name]) for _ in range(2)]
                if is_heavy or taken > SLOW_SECONDS:
                    seconds[name] = [min(step[0] for step in own)]
                    children[name].communicate()
                elif turn:
                    seconds[name] += [step[0] for step in own]
    times = {name: statistics.median(own) for name, own in seconds.items()}
    for name, taken in times.items():
        print(
            f"{kind:5} {name:38} {taken * 1e3:8.1f} ms ({taken / times['headrace']:6.2f}x) "
            f"{memory[name] / 2**20:7,.0f} MiB ({memory[name] / memory['headrace']:6.2f}x)",
            flush=True,
        )

    def beats(peer, figures, factor):
        """A peer that was killed in each of its forms is not beaten."""
        best = min(figure for name, figure in figures.items() if peer in name)
        return factor * figures["headrace"] <= best < math.inf

    if not beats("ATen", times, 1.3):
        return False
    return "PyG" not in "".join(times) or (beats("PyG", times, 3) and beats("PyG", memory, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edges", type=Path, help="source,relation,target, such as FB15k-237")
    parser.add_argument("--layers", nargs="+", default=["rgcn", "rgat", "hgt"])
    parser.add_argument("--heads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--pyg-python", help="a Python that has PyG with pyg-lib, as one more peer")
    parser.add_argument("--no-pyg", action="store_true", help="leave out the slowest peer")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve_steps(*options.serve, options)
    met = [compare(kind, options) for kind in options.layers]
    targets = "" if options.no_pyg else "3x PyG in half its memory, and "
    print(f"{targets}1.3x plain ATen:", "met" if all(met) else "MISSED")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
