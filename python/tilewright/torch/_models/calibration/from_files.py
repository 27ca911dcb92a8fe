"""Calibrates a checkpoint for `tilewright quantize`, without ever loading the dense model.

The model that runs is a *draft*: the checkpoint with plain rounding, loaded as any packed one is.
Each original matrix is read from the source's mapped files when its turn comes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tilewright._checkpoint.companions import CONFIG
from tilewright._checkpoint.conversion import Conversion
from tilewright._checkpoint.rule import EMBEDDING_FORMAT, rounding_for
from tilewright._formats import FORMATS
from tilewright._mx import MXTensor, select_rows
from tilewright._rounding import round_weight
from tilewright.torch._models.calibration.layer import (
    Layer,
    Matrix,
    as_original,
    head_layer,
    head_of,
    running_as,
)
from tilewright.torch._models.calibration.progress import Progress
from tilewright.torch._models.calibration.samples import (
    TEXTS,
    first_result,
    own_samples,
    run,
    windows_of,
)
from tilewright.torch._models.calibration.steps import calibrate
from tilewright.torch._models.config import read_config, skeleton_of, tokenizer_in
from tilewright.torch._models.dense import EXPERT_WEIGHTS, Gate
from tilewright.torch._models.experts import MXExperts
from tilewright.torch._models.names import Place
from tilewright.torch._models.packed import PackedLayer
from tilewright.torch._models.pretrained import without_adapter
from tilewright.torch._models.sampling import is_causal
from tilewright.torch._quality import Quality, QualityMeter

_TEXTS_FOR_EACH_HELD_OUT = 8
_ALL_TEXTS = TEXTS + TEXTS // _TEXTS_FOR_EACH_HELD_OUT


@dataclass(frozen=True)
class OutputError:
    """How far a model that predicts no next token lies from its original."""

    tokens: int
    relative_error: float
    """The norm of the change in its results, over theirs."""


def samples_for(folder: Path, text: str | None) -> torch.Tensor | None:
    """Checks that the model can be calibrated. There are no samples if it is to write its own."""
    if not (folder / CONFIG).is_file():
        raise ValueError(f"{folder}: has no {CONFIG}, so there is no model to calibrate")
    config, _ = read_config(folder / CONFIG, {})
    skeleton = skeleton_of(folder / CONFIG, config)
    kind = type(skeleton).__name__
    if skeleton.main_input_name != "input_ids":
        raise ValueError(
            f"{folder}: {kind} takes no text; calibrate it on its own kind of input, with quantize_"
        )
    if text is None:
        if not is_causal(skeleton):
            raise ValueError(
                f"{folder}: {kind} is no causal language model, so it cannot sample its own text; "
                "give --calibrate a text file"
            )
        return None
    if (tokenizer := tokenizer_in(folder, config)) is None:
        raise ValueError(f"{folder}: has no tokenizer, which a text needs")
    return windows_of(text, tokenizer, config, _ALL_TEXTS)


def _load(folder: Path) -> Any:
    """In float32, which is fast on every CPU and adds no rounding of its own.

    An adapter is left out: it is copied as it is, and was trained on the model without it.
    """
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    return without_adapter(folder, torch.float32, torch.device("cpu"))


def _matrix_at(place: Place) -> Matrix:
    leaf = place.name.rpartition(".")[2]
    return Matrix(EXPERT_WEIGHTS.index(leaf) if leaf in EXPERT_WEIGHTS else 0, place.expert)


class Calibration:
    """Making one writes and loads the draft.

    Args:
        conversion: Of the linear layers and experts alone.
        tables: The keys of the embeddings and heads that are to be packed too.
        draft: An empty folder, which must last as long as this object does.
    """

    def __init__(
        self, conversion: Conversion, tables: Iterable[str], draft: Path, progress: Progress
    ) -> None:
        self._conversion, self._progress = conversion, progress
        conversion.write(draft)
        self._model = _load(draft)
        origin = self._model.hf_quantizer.origin

        self._keys: dict[str, dict[Matrix, dict[str, Place]]] = defaultdict(dict)
        """For each layer and matrix, the stored weights that make it up."""
        for key in origin.packed:
            place = origin.places[key]
            self._keys[place.module].setdefault(_matrix_at(place), {})[key] = place
        self._layers = [self._layer(name) for name in self._keys]
        for layer in self._model.modules():
            if isinstance(layer, PackedLayer):  # They compute by themselves only to sample text.
                layer.precision = "fast"
        self._head_key, self._head = self._find_head(origin.places, tables)
        self._held_out = torch.empty(0)
        self.tokens = 0

    def _find_head(
        self, places: dict[str, Place], tables: Iterable[str]
    ) -> tuple[str, Layer | None]:
        """The head with its key, if it is one of the `tables` or is tied to one."""
        if (head := head_of(self._model)) is not None:
            for key in places.keys() & tables:
                if self._model.get_parameter(places[key].name) is head.weight:
                    rounding = rounding_for(EMBEDDING_FORMAT)
                    plain = round_weight(head.weight.detach(), EMBEDDING_FORMAT, rounding)
                    return key, head_layer(head, plain)
        return "", None

    def _layer(self, name: str) -> Layer:
        module = self._model.get_submodule(name)
        key = next(iter(next(iter(self._keys[name].values()))))
        gate, group = None, self._conversion.group(key)[0]
        if isinstance(module, MXExperts):
            gate = Gate(
                interleaved=module.interleaved,
                alpha=module.alpha,
                limit=module.limit,
                up_offset=module.up_offset,
            )
        return Layer(name, group, module, module._own_weights(), partial(self._read, name), gate)

    def _rows_at(self, place: Place, count: int) -> slice:
        return place.rows(count, self._model.get_submodule(place.module).interleaved)

    def _read(self, name: str, matrix: Matrix) -> torch.Tensor:
        if whole := self._keys[name].get(Matrix(matrix.weight)):
            rows = self._conversion.rows(next(iter(whole)))
            own = rows if matrix.expert is None else rows[matrix.expert]
            return torch.from_numpy(own.astype(np.float32, order="C"))
        parts = {place: self._conversion.rows(k) for k, place in self._keys[name][matrix].items()}
        n, k = sum(map(len, parts.values())), next(iter(parts.values())).shape[1]
        joined = np.empty((n, k), np.float32)
        for place, rows in parts.items():
            joined[self._rows_at(place, n)] = rows
        return torch.from_numpy(joined)

    def run(self, samples: torch.Tensor | None, bits: float | None) -> list[str]:
        """Returns the names of the layers that the samples never reached."""
        if samples is None:
            samples = own_samples(self._model, _ALL_TEXTS, self._progress.of("sampling text"))
        is_held_out = torch.arange(len(samples)) % (_TEXTS_FOR_EACH_HELD_OUT + 1) == 0
        self._held_out = samples[is_held_out]
        samples = samples[~is_held_out]
        self.tokens = samples.numel()
        plain = calibrate(self._model, self._layers, self._head, samples, bits, self._progress)
        return [layer.name for layer in plain]

    def bits(self) -> float:
        """The layers' average for each weight."""
        sizes = [layer.size for layer in self._layers]
        bits = [FORMATS[layer.weights[0].format].bits_per_value for layer in self._layers]
        return float(np.average(bits, weights=sizes))

    def weights(self) -> dict[str, MXTensor[Any]]:
        """By their keys, for `Conversion.write`."""
        ready = {} if self._head is None else {self._head_key: self._head.weights[0]}
        for layer in self._layers:
            for matrix, places in self._keys[layer.name].items():
                whole = matrix.of(layer.weights)
                for key, place in places.items():
                    is_part = place.expert is not None
                    rows = self._rows_at(place, whole.shape[0]) if is_part else slice(None)
                    ready[key] = select_rows(whole, rows)
        return ready

    @torch.no_grad()
    def check(self, folder: Path) -> Quality | OutputError:
        """Compares the checkpoint in `folder` with the original, on the samples held out."""
        quantized, meter = _load(folder), QualityMeter()
        advance = self._progress.of("checking", len(self._held_out))
        norm = change = 0.0
        for window in self._held_out[:, None]:
            with running_as(self._layers, as_original):
                want = first_result(run(self._model, window))
            got = first_result(run(quantized, window))
            if is_causal(self._model):
                meter.add(want, got, window)
            else:
                norm = math.hypot(norm, want.norm().item())
                change = math.hypot(change, (got - want).norm().item())
            advance(1)
        if is_causal(self._model):
            return meter.result()
        return OutputError(self._held_out.numel(), change / norm if norm else 0.0)
