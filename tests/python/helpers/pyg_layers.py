"""PyG's layers, with the weights of ours."""

import torch
from torch_geometric import nn

RELATIONAL = ("rgcn", "rgat", "hgt")


class PygLayer(torch.nn.Module):
    def __init__(self, kind, in_width, out_width, relations=1, heads=1):
        super().__init__()
        self.kind, self.types = kind, [("n", f"r{index}", "n") for index in range(relations)]
        self.conv = {
            "sage": lambda: nn.SAGEConv(in_width, out_width),
            "gat": lambda: nn.GATConv(in_width, out_width // heads, heads),
            "rgcn": lambda: nn.RGCNConv(in_width, out_width, relations),
            "rgat": lambda: nn.RGATConv(in_width, out_width // heads, relations, heads=heads),
            "hgt": lambda: nn.HGTConv(in_width, out_width, (["n"], self.types), heads),
        }[kind]()

    def renamed(self, ours):
        """Our parameters, or their gradients, by PyG's names and in its shapes."""
        if self.kind != "hgt":
            return ours
        theirs = {"skip.n": ours["skip"]} if "skip" in ours else {}
        for part in ("weight", "bias"):
            theirs[f"kqv_lin.lins.n.{part}"] = torch.cat([ours[f"{x}_lin.{part}"] for x in "kqv"])
            theirs[f"out_lin.lins.n.{part}"] = ours[f"out_lin.{part}"]
        for name in ("k_rel", "v_rel"):
            theirs[f"{name}.weight"] = ours[name].transpose(0, 1).flatten(0, 1)
        for edge_type, priors in zip(self.types, ours["p_rel"], strict=True):
            theirs[f"p_rel.{'__'.join(edge_type)}"] = priors[None]
        return theirs

    def take(self, ours):
        assert not self.conv.load_state_dict(self.renamed(ours), strict=False).unexpected_keys
        return self

    def edges(self, edge_index, edge_type):
        """As its forward takes them."""
        if self.kind == "hgt":
            return ({name: edge_index[:, edge_type == r] for r, name in enumerate(self.types)},)
        return (edge_index, edge_type) if self.kind in RELATIONAL else (edge_index,)

    def forward(self, x, edges):
        return self.conv({"n": x}, *edges)["n"] if self.kind == "hgt" else self.conv(x, *edges)
