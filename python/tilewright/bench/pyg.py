"""Epochs of PyTorch Geometric's models after `accelerate`, beside the stock models."""

import importlib
import importlib.util
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.bench.environment import Environment
from tilewright.bench.timers import Call
from tilewright.bench.timing import Contest, Workload

WIDTH, LAYERS, HEADS, CLASSES = 64, 2, 4, 16
OURS = "tilewright"


def import_pyg() -> Any:
    torch = importlib.import_module("torch")
    # PyTorch Geometric 2.8 calls this as it loads, and PyTorch has dropped it.
    vars(torch.jit).setdefault("script", lambda source: source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module("torch_geometric")


@dataclass(frozen=True)
class Training:
    """A model of `torch_geometric.nn`, and the random graphs that one epoch visits."""

    model: str
    nodes: int = 100_000
    edges: int = 2_000_000
    batches: int = 1

    def __str__(self) -> str:
        batches = f"{self.batches} batches of " if self.batches > 1 else ""
        return f"{self.model} epoch, {batches}{self.nodes} nodes {self.edges} edges"

    @property
    def stock_routes(self) -> list[str]:
        """PyG has a sparse product for some layers, which pays if the graph stays."""
        has_product = self.model in ("GraphSAGE", "GCN", "GIN") and self.batches == 1
        return ["edge_index", "CSR"] if has_product else ["edge_index"]

    def epoch(self, route: str) -> Call:
        """A new model, and a call that runs it over the graphs and returns its gradients."""
        torch, pyg = importlib.import_module("torch"), import_pyg()
        torch.manual_seed(0)
        x, labels = torch.randn(self.nodes, WIDTH), torch.randint(CLASSES, (self.nodes,))
        graphs = [self._graph(torch, pyg, route) for _ in range(self.batches)]
        options = self._options(torch, route)
        model = getattr(pyg.nn, self.model)(WIDTH, WIDTH, LAYERS, CLASSES, **options)
        if route == OURS:
            importlib.import_module("tilewright.torch").accelerate(model)

        def run() -> list[Any]:
            model.zero_grad()
            for graph in graphs:
                torch.nn.functional.cross_entropy(model(x, graph), labels).backward()
            return [parameter.grad for parameter in model.parameters()]

        return run

    def _graph(self, torch: Any, pyg: Any, route: str) -> Any:
        # The edges are distinct, because a sparse matrix would merge repeated ones. They have no
        # self-loops, which GCN keeps in a sparse matrix and replaces in an `edge_index`.
        pairs = torch.randint(self.nodes * (self.nodes - 1), (self.edges,)).unique()
        pairs = pairs[torch.randperm(len(pairs))]
        source = pairs % self.nodes
        target = (source + 1 + pairs // self.nodes) % self.nodes
        if route != "CSR":
            return torch.stack([source, target])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Sparse tensors announce that they are in beta.
            return pyg.utils.to_torch_csr_tensor(torch.stack([target, source]), size=self.nodes)

    def _options(self, torch: Any, route: str) -> dict[str, Any]:
        if self.model == "GCN":
            return {"cached": route != OURS and self.batches == 1}
        if self.model == "PNA":
            degrees = torch.eye(self.edges // self.nodes + 1)[-1]
            scalers = ["identity", "amplification", "attenuation"]
            return {
                "aggregators": ["mean", "min", "max", "std"],
                "scalers": scalers,
                "deg": degrees,
            }
        return {"heads": HEADS} if self.model == "GAT" else {}


def are_close(gradients: list[Any], stock: list[Any]) -> bool:
    """Rounding moves a few values across a ReLU's corner, so gradients are judged as a whole."""
    error = sum(float((a - b).square().sum()) for a, b in zip(gradients, stock, strict=True))
    return error <= 1e-6 * sum(float(b.square().sum()) for b in stock)


def _prepare(training: Training, env: Environment) -> Contest:
    *_, fastest = training.stock_routes
    stock = training.epoch(fastest)
    return Contest(
        [training.epoch(OURS)],
        lambda gradients: are_close(gradients, stock()),
        peers={f"PyG, {fastest}": [stock]},
        rounds=5,
    )


_TRAININGS = [
    *map(Training, ("GraphSAGE", "GCN", "GAT")),
    Training("GraphSAGE", nodes=4000, edges=20_000, batches=5),
]
_HAS_PYG = all(map(importlib.util.find_spec, ("torch", "torch_geometric")))
WORKLOADS = [Workload(str(one), partial(_prepare, one)) for one in _TRAININGS if _HAS_PYG]
