"""Checkpoints that other libraries write, ways to damage them, and ways to compare them."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

import formulas

INDEX = "model.safetensors.index.json"


def save_sharded(tensors, folder, count):
    """Neighbours, such as a weight and its scale, go to different shards."""
    folder.mkdir(exist_ok=True)
    shards = [folder / f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    where = {name: shards[i % count].name for i, name in enumerate(tensors)}
    for shard in shards:
        save_file({name: t for name, t in tensors.items() if where[name] == shard.name}, shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": where}))
    return shards


def as_hub_snapshot(folder, cache):
    """Moves the files to blobs with no ending, and links to them, as huggingface_hub does."""
    snapshot = cache / "snapshots/0123abc"
    snapshot.mkdir(parents=True)
    (cache / "blobs").mkdir()
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(cache / f"blobs/{number}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    return snapshot


def damaged_copies(content, header_bytes, random):
    """Cut at each byte of the header and a few after, then with a byte of the header changed."""
    for length in [*range(header_bytes), *random.integers(len(content), size=20)]:
        yield content[:length]
    for _ in range(300):
        place = random.integers(header_bytes)
        byte = random.choice([random.integers(256), *b'0189"\0\xff'])
        yield content[:place] + bytes([byte]) + content[place + 1 :]


def same_bytes(a, b):
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def packed(weight):
    """The bytes, the scales, and the values that they stand for."""
    data, scale = formulas.mx_quantize(weight.detach().numpy(), "e2m1", "even")
    values = formulas.mx_dequantize(data, scale, "e2m1", weight.shape[-1]).astype(np.float32)
    return [torch.from_numpy(np.ascontiguousarray(part)) for part in (data, scale, values)]


def assert_near(got, want, error=1e-4):
    """Each element, relative to the largest: sums through many layers cancel."""
    torch.testing.assert_close(got, want, rtol=0, atol=error * want.abs().max().item())


def files_of(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}
