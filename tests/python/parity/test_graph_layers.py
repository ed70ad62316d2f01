"""`headrace.graph.Layer` against PyG's layers."""

import copy
import itertools

import pytest
import torch
from headrace import InputError
from headrace.graph import Edges, Layer
from helpers.pyg_layers import RELATIONAL, PygLayer

KINDS = ["sage", "gat", "rgcn", "rgat", "hgt"]
# Nodes, targets, edges, relations, the widths in and out, and heads. Between them, every pass pays.
CASES = [
    (61, 61, 400, 5, 13, 21, 3),
    (300, 25, 2500, 4, 32, 32, 1),
    (200, 30, 1500, 3, 80, 80, 2),
    (7, 7, 1, 1, 1, 1, 1),
]


def random_graph(nodes, targets, edges, relations):
    """With repeated edges, self-loops, a hub, nodes without edges, and a relation without any."""
    sources = torch.randint(nodes - 1, (edges,))
    ends = (torch.rand(edges) ** 3 * (targets - 1)).long()
    return torch.stack([sources, ends]), torch.randint(max(relations - 1, 1), (edges,))


def assert_close(ours, theirs, name):
    allowed = 2e-5 * max(theirs.abs().max().item(), 1)
    torch.testing.assert_close(ours, theirs, atol=allowed, rtol=0, msg=lambda text: name + text)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_pygs_with_each_pass_on_and_off(kind, case):
    nodes, targets, edges, relations, in_width, out_width, heads = case
    shape = {"relations": relations if kind in RELATIONAL else 1}
    shape["heads"] = heads if "gat" in kind or kind == "hgt" else 1
    torch.manual_seed(edges)
    edge_index, edge_type = random_graph(nodes, targets, edges, relations)
    x, d_out = torch.randn(nodes, in_width, requires_grad=True), torch.randn(targets, out_width)
    weights = Layer(kind, in_width, out_width, **shape).state_dict()
    weights = {name: value + 0.1 * torch.randn_like(value) for name, value in weights.items()}
    reference = PygLayer(kind, in_width, out_width, **shape).take(weights)
    expected = reference(x, reference.edges(edge_index, edge_type))[:targets]
    expected.backward(d_out)

    sorted_edges = Edges(edge_index, edge_type, nodes=nodes, targets=targets)
    programs = set()
    for compact, reorder in itertools.product([False, True], repeat=2):
        layer = Layer(kind, in_width, out_width, **shape, compact=compact, reorder=reorder)
        layer.load_state_dict(weights)
        programs.add(layer.describe(sorted_edges))
        own_x = x.detach().requires_grad_()
        out = layer(own_x, sorted_edges)
        out.backward(d_out)
        assert_close(out, expected, "output")
        assert_close(own_x.grad, x.grad, "x")
        gradients = {name: value.grad for name, value in layer.named_parameters()}
        for name, gradient in reference.renamed(gradients).items():
            assert_close(gradient, reference.conv.get_parameter(name).grad, name)
    assert len(programs) >= (3 if case == CASES[1] else 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_behaves_as_a_module(kind):
    torch.manual_seed(0)
    layer = Layer(kind, 8, 8, relations=3 if kind in RELATIONAL else 1)
    graph = random_graph(20, 20, 90, 3)
    x = torch.randn(8, 20).t()
    out = layer(x, *graph)
    first = torch.autograd.grad(out.sum(), list(layer.parameters()), retain_graph=True)
    torch.testing.assert_close(first, torch.autograd.grad(out.sum(), list(layer.parameters())))
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(copy.deepcopy(layer)(x, *graph), out)
    alone = layer(x.requires_grad_(), graph[0][:, :0], graph[1][:0])
    alone.relu_().sum().backward()
    assert x.grad.isfinite().all()
    assert torch.equal(alone[19], out[19].relu())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda layer, x, ends, types: layer(x[:4], ends, types), "edge 1 has the source 4"),
        (lambda layer, x, ends, types: layer(x, ends, types + 2), "edge 1 has the relation 3"),
        (lambda layer, x, ends, types: layer(x, ends), "needs edge_type"),
        (lambda layer, x, ends, types: layer(x, ends.float(), types), "edge_index as integers"),
        (lambda layer, x, ends, types: layer(x[:, :3], ends, types), r"x as float32 \[5, 4\]"),
        (lambda layer, x, ends, types: layer.double()(x, ends, types), "weight as float32"),
        (lambda *_: Layer("gcn", 4, 4), "Known layers: sage"),
        (lambda *_: Layer("gat", 4, 10, heads=4), "10 cannot be shared among 4 heads"),
        (lambda *_: Layer("sage", 4, 4, relations=2), "does not tell relations apart"),
    ],
)
def test_misuse_gets_a_message(use, message):
    ends, types = torch.tensor([[0, 4], [1, 2]]), torch.tensor([0, 1])
    with pytest.raises(InputError, match=message):
        use(Layer("rgcn", 4, 4, relations=3), torch.ones(5, 4), ends, types)
