"""Trains GraphSAGE with PyG on a generated graph. Two marked lines put its features in a Table.

pip install torch_geometric
python examples/pyg_table.py
"""

import torch
import torch.nn.functional as F
from headrace import Table  # Changed: added.
from torch_geometric import seed_everything
from torch_geometric.datasets import FakeDataset
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import k_hop_subgraph

seed_everything(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
data = FakeDataset(avg_num_nodes=4000, avg_degree=4, num_channels=256, num_classes=4)[0]
data.x = Table(data.x, ram="1MiB")  # Changed: added. It could as well be Table("features.npy").
data = data.to(device)

model = GraphSAGE(data.num_features, 32, num_layers=2, out_channels=4).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
for epoch in range(1, 4):
    right = 0
    for batch in torch.randperm(data.num_nodes).to(device).split(256):
        nodes, edge_index, places, _ = k_hop_subgraph(
            batch, 2, data.edge_index, relabel_nodes=True, num_nodes=data.num_nodes
        )
        logits = model(data.x[nodes], edge_index)[places]
        loss = F.cross_entropy(logits, data.y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        right += int((logits.argmax(1) == data.y[batch]).sum())
    print(f"epoch {epoch}: loss {loss.item():.6f}, accuracy {right / data.num_nodes:.1%}")
