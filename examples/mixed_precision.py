"""Trains in float16 with PyTorch's scaler and with tilewright's, which says what overflowed."""

import torch
from torch import nn

from tilewright.torch import GradScaler, clip_grad_norm_

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 40
BAD_STEP = 25


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Linear(16, 32)
        self.sensor = nn.Linear(1, 32)
        self.head = nn.Linear(32, 1)

    def forward(self, features: torch.Tensor, reading: torch.Tensor) -> torch.Tensor:
        hidden = torch.tanh(self.features(features)) + self.sensor(reading) / 1000
        return self.head(hidden)


def train(ours: bool) -> tuple[list[int], float]:
    """Returns the steps that were skipped, and the last loss."""
    torch.manual_seed(0)
    model = Model().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = (GradScaler if ours else torch.amp.GradScaler)(DEVICE, init_scale=2.0**12)
    clip = clip_grad_norm_ if ours else nn.utils.clip_grad_norm_

    skipped = []
    for step in range(STEPS):
        features, reading = torch.randn(64, 17, device=DEVICE).split([16, 1], dim=1)
        target = features[:, :4].mean(1, keepdim=True)
        if step == BAD_STEP:
            reading[0] = 60_000  # a glitch that fits in float16, unlike its scaled gradients

        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = nn.functional.mse_loss(model(features, reading), target)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip(model.parameters(), max_norm=1.0)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()

        if scaler.get_scale() < scale:
            skipped.append(step)
        if ours:
            for name, nans, infs in scaler.culprits(model):
                print(f"step {step} skipped: the gradient of {name} has {nans} NaN, {infs} Inf")
    return skipped, loss.item()


if __name__ == "__main__":
    results = {"PyTorch": train(ours=False), "tilewright": train(ours=True)}
    for name, (skipped, loss) in results.items():
        print(f"{name:10}  skipped steps {skipped}, last loss {loss:.4f}")
    if results["PyTorch"][0] != results["tilewright"][0]:
        raise SystemExit("the scalers disagree")
