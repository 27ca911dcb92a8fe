"""Trains GraphSAGE in PyTorch Geometric twice: with its own aggregation, and with tilewright's."""

from typing import Any

import torch

import tilewright as tw

# PyTorch Geometric 2.8 calls this as it loads, and PyTorch has dropped it.
vars(torch.jit).setdefault("script", lambda source: source)
from torch_geometric.nn import Aggregation, GraphSAGE  # noqa: E402

NODES, EDGES, FEATURES, CLASSES = 2000, 30_000, 32, 5


class PlannedMean(Aggregation):
    """For training on one graph: its edges are sorted once, for every layer and step."""

    def __init__(self, plan: tw.ScatterPlan[torch.Tensor]) -> None:
        super().__init__()
        self.plan = plan

    def forward(self, x: torch.Tensor, *_: Any, dim: int = -2, **__: Any) -> torch.Tensor:
        return tw.scatter_mean(x, self.plan, dim)


def communities() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Most edges join nodes of one class, and a node's own features say little of it."""
    labels = torch.arange(NODES) % CLASSES
    source = torch.randint(NODES, (EDGES,))
    hops = CLASSES * torch.randint(NODES, (EDGES,)) + (torch.rand(EDGES) < 0.2)
    features = torch.randn(NODES, FEATURES) + 0.2 * torch.randn(CLASSES, FEATURES)[labels]
    return features, torch.stack([source, (source + hops) % NODES]), labels


def train(aggregation: str | Aggregation, graph: tuple[torch.Tensor, ...]) -> list[float]:
    features, edges, labels = graph
    torch.manual_seed(1)
    model = GraphSAGE(FEATURES, 64, num_layers=2, out_channels=CLASSES, aggr=aggregation)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    losses = []
    for _ in range(40):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(features, edges), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    graph = communities()
    stock = train("mean", graph)
    ours = train(PlannedMean(tw.ScatterPlan(graph[1][1], NODES)), graph)
    for step in range(0, len(ours), 13):
        print(f"step {step:2}: stock {stock[step]:.6f}, tilewright {ours[step]:.6f}")
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)
    assert ours[-1] < ours[0] / 2
    print("The loss follows the stock model's.")


if __name__ == "__main__":
    main()
