"""Trains GraphSAGE in PyTorch Geometric twice: as it comes, and after `accelerate`."""

import copy

import torch

from tilewright.torch import accelerate

# PyTorch Geometric 2.8 calls this as it loads, and PyTorch has dropped it.
vars(torch.jit).setdefault("script", lambda source: source)
from torch_geometric.nn import GraphSAGE  # noqa: E402

NODES, EDGES, FEATURES, CLASSES = 2000, 30_000, 32, 5
STEPS = 40


def communities() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Most edges join nodes of one class, and a node's own features say little of it."""
    labels = torch.arange(NODES) % CLASSES
    source = torch.randint(NODES, (EDGES,))
    hops = CLASSES * torch.randint(NODES, (EDGES,)) + (torch.rand(EDGES) < 0.2)
    features = torch.randn(NODES, FEATURES) + 0.2 * torch.randn(CLASSES, FEATURES)[labels]
    return features, torch.stack([source, (source + hops) % NODES]), labels


def train(model: torch.nn.Module, graph: tuple[torch.Tensor, ...]) -> list[float]:
    features, edges, labels = graph
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    losses = []
    for step in range(STEPS):
        if step == STEPS // 2:  # The graph may change at any time. Here it loses half of its edges.
            edges = edges[:, ::2]
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(features, edges), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    graph = communities()
    stock_model = GraphSAGE(FEATURES, 64, num_layers=2, out_channels=CLASSES)
    our_model = copy.deepcopy(stock_model)
    print("Switched:", *accelerate(our_model))
    stock, ours = train(stock_model, graph), train(our_model, graph)
    for step in range(0, STEPS, 13):
        print(f"step {step:2}: stock {stock[step]:.6f}, tilewright {ours[step]:.6f}")
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)
    assert ours[-1] < ours[0] / 2
    print("The loss follows the stock model's.")


if __name__ == "__main__":
    main()
