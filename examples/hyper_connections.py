"""Trains a small language model with HyperConnection, and its twin in plain PyTorch.

The model learns the letters of this file. Usage: hyper_connections.py [STEPS]
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from tilewright.torch import HyperConnection

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, STREAMS, HEADS, LAYERS = 64, 4, 4, 2
BATCH, CONTEXT = 8, 32


class PlainHyperConnection(HyperConnection):
    """The same parameters, with the formulas written out."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        n, eps = self.streams, self.eps
        m = functional.rms_norm(x.flatten(-2), [n * self.width], eps=self.norm_eps) @ self.weight.T
        scales = torch.cat([self.scale[:2].repeat_interleave(n), self.scale[2].expand(n * n)])
        pre, post, res = (scales * m + self.bias).split([n, n, n * n], dim=-1)
        h_pre, h_post = pre.sigmoid() + eps, 2 * post.sigmoid()
        h_res = res.unflatten(-1, (n, n)).softmax(-1) + eps
        for axis in [-2] + [-1, -2] * (self.iters - 1):
            h_res = h_res / (h_res.sum(axis, keepdim=True) + eps)
        h_out = self.sublayer((h_pre[..., None] * x).sum(-2))
        return h_res.mT @ x + h_post[..., None] * h_out[..., None, :]


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class LanguageModel(nn.Module):
    def __init__(self, connection: type[HyperConnection]) -> None:
        super().__init__()
        self.letters = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential()
        for _ in range(LAYERS):
            mlp = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
            for parts in ([Attention()], mlp):
                sublayer = nn.Sequential(nn.RMSNorm(WIDTH), *parts)
                self.layers.append(connection(sublayer, WIDTH, STREAMS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        streams = HyperConnection.expand(self.letters(text) + self.positions, STREAMS)
        return self.head(HyperConnection.collapse(self.layers(streams)))


def train(connection: type[HyperConnection], steps: int) -> list[float]:
    """Returns the loss of each step."""
    torch.manual_seed(0)
    model = LanguageModel(connection).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    passages = torch.tensor(list(Path(__file__).read_bytes()), device=DEVICE).unfold(
        0, CONTEXT + 1, 1
    )
    losses = []
    for _ in range(steps):
        batch = passages[torch.randint(len(passages), (BATCH,))]
        loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    plain, ours = train(PlainHyperConnection, steps), train(HyperConnection, steps)
    print("step  PyTorch  tilewright")
    for step in range(0, steps, max(1, steps // 10)):
        print(f"{step:4}  {plain[step]:7.4f}  {ours[step]:10.4f}")
    if not torch.allclose(torch.tensor(ours), torch.tensor(plain), rtol=0.01):
        raise SystemExit("the losses have drifted apart")
