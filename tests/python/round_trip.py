"""Takes a tiny model through every way of packing, saving and loading it, and judges each step.

The dense model's weights are first rounded to values that MXFP4 holds exactly, as NVFP4 and MXFP8
then do. Packing loses nothing, so the dense model is the reference for every step, whichever layers
are packed.
"""

import contextlib
import copy
import inspect
import io
import itertools
import json
import random
import re
import warnings
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from safetensors import safe_open
from torch import nn
from transformers import CompressedTensorsConfig, Mxfp4Config
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import auto as quantizers
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

import tilewright.cli
import tilewright.torch
from formulas import ELEMENTS
from guessable import is_guessable
from tilewright._checkpoint.conversion import Conversion
from tilewright._checkpoint.guessed_architecture import guessable_types
from tilewright._checkpoint.rule import MODEL_FORMATS
from tilewright._checkpoint.settings import experts_of
from tilewright._rounding import round_weight
from tiny_models import NoTinyModel, outputs, tiny_model

RIGHT, REFUSED, NOTHING_TO_PACK = "right", "refused", "nothing to pack"
WRONG, FAILED = "WRONG", "FAILED"  # A step of ours that raises has failed; transformers may refuse.

KEEPS = ("layer", "experts")
MIXED = "mixed"
"""In the place of a format: the layers take all three in turn, and quantize_ is left out."""
FORMATS = (*MODEL_FORMATS, MIXED)

# Only the order of float32 sums differs from the reference.
_TOLERANCE = 1e-3
_BLOCK = 32
_PLAIN_PRODUCTS = (nn.Linear.forward, Conv1D.forward)
_NOTHING_TO_PACK = r"\b(nothing|no) [\w' ]*(to|can be) (pack|quanti[sz]e)"


@dataclass
class Step:
    verdict: str
    message: str = ""
    packed: list[str] = field(default_factory=list)
    """The dense model's weights that are in packed layers, after a step of ours."""
    share: float = 0
    """The part of all parameters that those weights are."""
    warnings: list[str] = field(default_factory=list)


@dataclass
class Result:
    model_type: str
    format: str = "mxfp4"
    embeddings: bool = False
    model_class: str = ""
    inputs: list[str] = field(default_factory=list)
    is_mixture: bool = False
    skipped: tuple[str, str] | None = None
    """The kind of reason, and the details."""
    kept: dict[str, list[str]] = field(default_factory=dict)
    """The patterns that the command and quantize_ were given."""
    steps: dict[str, Step] = field(default_factory=dict)
    """The writers are "command", "resave" and "quantize_". Each is followed by the readers of its
    folder: "command/tilewright", "command/transformers", "command/dequantize", and so on."""
    same_layers: bool | None = None
    """Whether the command and quantize_ packed the same weights, if both worked."""

    is_guessable: bool = False
    """Whether the command could do without transformers for this type."""

    @property
    def faults(self):
        return {name: step for name, step in self.steps.items() if step.verdict in (WRONG, FAILED)}


class _Mismatch(Exception):
    """A model loaded and ran, but is not the reference."""


def rounded_both_ways(weight):
    """Each tile of 32 by 32 gets one scale, so a block along either axis is exact in MXFP4."""
    rows, columns = weight.shape[-2:]
    magnitudes = weight.abs().reshape(-1, rows, columns)
    largest = nn.functional.max_pool2d(magnitudes, _BLOCK, ceil_mode=True)
    scales = torch.exp2(torch.frexp(largest).exponent - 3.0)
    scales = scales[:, torch.arange(rows) // _BLOCK][..., torch.arange(columns) // _BLOCK]
    scales = scales.reshape(weight.shape)
    codes = (weight / scales).clamp(-6, 6).numpy().astype(ELEMENTS["e2m1"])
    return torch.from_numpy(codes.astype(np.float32)) * scales


@torch.no_grad()
def _make_packing_lossless(model):
    unsaved = model._keys_to_ignore_on_save or ()
    for name, weight in model.named_parameters():
        if name not in unsaved and weight.ndim in (2, 3) and weight.numel():
            weight.copy_(rounded_both_ways(weight))


def _described(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _is_ours(thing):
    return thing.__module__.partition(".")[0] == "tilewright"


def _require_close(what, got, want):
    if got.shape != want.shape:
        raise _Mismatch(f"{what} has the shape {list(got.shape)}, not {list(want.shape)}")
    usable = want.abs() < 1e30  # Masked logits are the lowest float or -Inf.
    error, size = (got - want)[usable].double().norm(), want[usable].double().norm()
    if not error <= _TOLERANCE * size or not torch.equal(got.abs() < 1e30, usable):
        raise _Mismatch(f"{what} is off by {error / size:.2g} of its norm")


def _require_moved(name, fused, model):
    """transformers splits Llama 4's experts. Each part must be a run of the fused columns."""
    owner, _, leaf = name.rpartition(".")
    kinds = leaf.removesuffix("_proj").split("_")
    try:
        experts = model.get_submodule(owner)
        parts = [[getattr(one, f"{kind}_proj").weight.T for kind in kinds] for one in experts]
    except (AttributeError, TypeError):
        raise _Mismatch(f"{name} is gone") from None
    if not torch.equal(torch.stack([torch.cat(part, 1) for part in parts]).float(), fused):
        raise _Mismatch(f"{name} has other values")


def _probe(dense):
    """Arguments that reach every weight of a layer, or None if only its model knows how."""
    if isinstance(dense, nn.Linear | Conv1D) and type(dense).forward in _PLAIN_PRODUCTS:
        return (torch.eye(dense.nx if isinstance(dense, Conv1D) else dense.in_features),)
    if isinstance(dense, nn.Embedding) and type(dense).forward is nn.Embedding.forward:
        return (torch.arange(dense.num_embeddings),)
    arguments = list(inspect.signature(dense.forward).parameters)
    if len(arguments) == 3 and re.search("ind(ex|ices)", arguments[1]):
        down = getattr(dense, "down_proj", None)
        if isinstance(down, torch.Tensor):
            experts = len(down)
            width = down.shape[2 if getattr(dense, "is_transposed", False) else 1]
            index = torch.arange(2 * experts).reshape(experts, 2) % experts
            return torch.randn(experts, width), index, torch.rand(experts, 2)
    return None


class _Reference:
    def __init__(self, model, inputs):
        self.model, self.inputs = model, inputs
        self.outputs = outputs(model, inputs)
        self.tensors = model.state_dict()

    @torch.no_grad()
    def compare(self, model, missing=()):
        """Raises _Mismatch unless `model` is the same. Returns the weights that it holds packed."""
        results = outputs(model, self.inputs)  # A model that raises here misleads nobody.
        if missing:
            raise _Mismatch(f"{len(missing)} tensors were not loaded, such as {min(missing)}")
        modules = model.named_modules(remove_duplicate=False)
        ours = {name: module for name, module in modules if _is_ours(type(module))}
        tensors, packed = model.state_dict(), []
        for name, want in self.tensors.items():
            got = tensors.get(name)
            is_dense = got is not None and got.is_floating_point() == want.is_floating_point()
            if not is_dense and any(name.startswith(f"{layer}.") for layer in ours):
                packed += [name] if want.ndim > 1 and "bias" not in name.rpartition(".")[2] else []
            elif got is None:
                _require_moved(name, want, model)
            elif not torch.equal(got.to(want.dtype), want):
                raise _Mismatch(f"{name} has other values")
        for name in ours.keys() & {weight.rpartition(".")[0] for weight in packed}:
            dense = self.model.get_submodule(name)
            if arguments := _probe(dense):
                _require_close(f"the result of {name}", ours[name](*arguments), dense(*arguments))
        if len(results) != len(self.outputs):
            raise _Mismatch(f"it has {len(results)} outputs, not {len(self.outputs)}")
        for number, (got, want) in enumerate(zip(results, self.outputs, strict=True)):
            _require_close(f"output {number}", got, want)
        return sorted(packed)

    def share(self, names):
        sizes = {self.tensors[name].data_ptr(): self.tensors[name].numel() for name in names}
        return sum(sizes.values()) / self.model.num_parameters()  # Tied weights count once.


@contextlib.contextmanager
def _judged(steps, name, on_error=FAILED):
    """Records the verdict on the block, which is right unless it raises or says otherwise."""
    step = steps[name] = Step(RIGHT)
    with (
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as printed,
    ):
        warnings.simplefilter("always")
        try:
            yield step
        except _Mismatch as mismatch:
            step.verdict, step.message = WRONG, str(mismatch)
        except Exception as error:
            step.verdict, step.message = on_error, _described(error)
    notes = re.findall("^(?:note|warning): .*", printed.getvalue(), re.MULTILINE)
    step.warnings = sorted({*notes, *(str(warning.message) for warning in caught)})


@contextlib.contextmanager
def _stock_quantizers():
    """Makes transformers' registries what they are in a process that never imported tilewright."""
    with contextlib.ExitStack() as patches:
        for registry, stock in [
            (quantizers.AUTO_QUANTIZER_MAPPING, CompressedTensorsHfQuantizer),
            (quantizers.AUTO_QUANTIZATION_CONFIG_MAPPING, CompressedTensorsConfig),
        ]:
            theirs = {name: entry for name, entry in registry.items() if not _is_ours(entry)}
            theirs["compressed-tensors"] = stock
            patches.enter_context(mock.patch.dict(registry, theirs, clear=True))
        yield


def _read_with_transformers(reference, folder, **options):
    with _stock_quantizers():
        model, report = type(reference.model).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **options
        )
        if any(_is_ours(type(module)) for module in model.modules()):
            raise _Mismatch("tilewright took part in loading it")
        # compressed-tensors expands weights to bfloat16, in a hook before the first call. That is
        # exact, so widening them again lets us judge the model as strictly as our own.
        model.register_forward_pre_hook(lambda model, _: nn.Module.float(model) and None)
        reference.compare(model, report["missing_keys"])


def _read_everywhere(steps, writer, reference, folder):
    """Returns the model as we load it, if it is right."""
    model = None
    with _judged(steps, f"{writer}/tilewright") as step:
        loaded = tilewright.torch.from_pretrained(folder, dtype=torch.float32)
        step.packed = reference.compare(loaded)
        step.share, model = reference.share(step.packed), loaded
    with _judged(steps, f"{writer}/transformers", REFUSED):
        _read_with_transformers(reference, folder)
    with _judged(steps, f"{writer}/dequantize", REFUSED):
        stored = json.loads((folder / "config.json").read_text())["quantization_config"]
        is_gpt_oss_layout = stored["quant_method"] == "mxfp4"
        settings = (Mxfp4Config if is_gpt_oss_layout else CompressedTensorsConfig)(dequantize=True)
        _read_with_transformers(reference, folder, quantization_config=settings)
    return model


def _write_mixed(source, target, patterns, embeddings):
    conversion = Conversion(source, patterns, "e2m1", embeddings)
    turns = itertools.cycle(["e2m1"] if conversion.selection.is_gpt_oss else MODEL_FORMATS.values())
    chosen, ready = {}, {}
    for key in (key for key, format in conversion.formats.items() if format == "e2m1"):
        if (unit := experts_of(key) or conversion.group(key)[0]) not in chosen:
            chosen[unit] = next(turns)
        rows = np.array(conversion.rows(key), np.float32, order="C")
        ready[key] = round_weight(rows, chosen[unit], "floor", largest=conversion.largest(key))
    target.mkdir()
    conversion.write(target, ready=ready)


def _run_command(step, result, source, target):
    patterns = result.kept.get("command", ())
    if result.format == MIXED:
        _write_mixed(source, target, patterns, result.embeddings)
        return
    options = ["--format", result.format, *["--embeddings"] * result.embeddings]
    options += [word for pattern in patterns for word in ("--keep", pattern)]
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        status = tilewright.cli.main(["quantize", str(source), str(target), *options])
    step.message = " ".join(printed.getvalue().split())
    if status and result.format != "mxfp4" and "use --format mxfp4" in step.message:
        step.verdict = REFUSED
    elif status:
        step.verdict = NOTHING_TO_PACK if re.search(_NOTHING_TO_PACK, step.message) else FAILED


def _stored_layers(folder):
    """The stored matrices, by the name of their module."""
    with safe_open(folder / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if name.endswith(".weight")]  # noqa: SIM118
        tensors = {name.removesuffix(".weight"): file.get_tensor(name) for name in names}
    return {name: tensor for name, tensor in tensors.items() if tensor.ndim == 2}


def _patterns_to_keep(keep, seed, model, folder):
    """The same layers by the command's names and by quantize_'s, or None if there are none."""
    modules = dict(model.named_modules())
    if keep == "experts":
        with safe_open(folder / "model.safetensors", "pt") as file:
            stored = list(file.keys())
        found = [
            sorted({match[0] for name in names if (match := re.match(r".*?\.experts\b", name))})
            for names in (stored, modules)
        ]
        if not found[0]:  # They are stored fused, under names of their own.
            with safe_open(folder / "model.safetensors", "pt") as file:
                fused = [name for name in stored if len(file.get_slice(name).get_shape()) == 3]
            found[0] = [name.removesuffix(".weight") for name in fused if "moe" in name]
        return {"command": found[0], "quantize_": found[1]} if all(found) else None

    # transformers renames layers as it saves them, so their values tell which is which.
    stored = _stored_layers(folder)
    pairs = [
        {"command": [stored_name], "quantize_": [name]}
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Conv1D) and re.search(r"\.[0-9]+\.", name)
        if not any(size % _BLOCK for size in module.weight.shape)
        for stored_name, tensor in stored.items()
        if torch.equal(tensor, module.weight)
    ]
    if keep != "layer":
        pairs = [pair for pair in pairs if pair["command"][0].endswith(f".{keep}")]
    renamed = [
        pair for pair in pairs if _last_parts(pair["command"]) != _last_parts(pair["quantize_"])
    ]
    return random.Random(seed).choice(renamed or pairs) if pairs else None


def _last_parts(names):
    """What follows the block's number."""
    return [re.split(r"\.[0-9]+\.", name)[-1] for name in names]


def _require_kept(step, result):
    kept = tuple(f"{name}." for name in result.kept.get("quantize_", ()))
    if packed := [name for name in step.packed if name.startswith(kept)]:
        step.verdict, step.message = FAILED, f"{packed[0]} was to be kept, but is packed"


def dense_reference(result, folder):
    """Saves the dense model. If transformers cannot load even that, the result is skipped."""
    try:
        model, inputs = tiny_model(result.model_type)
    except NoTinyModel as reason:
        result.skipped = (reason.args[0], " ".join(reason.args[1].split())[:400])
        return None
    result.model_class, result.inputs = type(model).__name__, list(inputs)
    result.is_mixture = any("expert" in name for name, _ in model.named_parameters())
    _make_packing_lossless(model)
    for _ in range(2):  # Loading resets a few values, such as a padding row, so try its result too.
        with _judged({}, "dense") as step:
            reference = _Reference(model, inputs)
            model.save_pretrained(folder)
            model, report = type(model).from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
            reference.compare(model, report["missing_keys"])
            return reference
    result.skipped = ("transformers does not load it back", step.message)
    return None


def pack_and_load(result, reference, folder, keep, seed):
    """Adds the verdicts of all steps that follow `dense_reference` to the result."""
    steps = result.steps
    if keep:
        result.kept = _patterns_to_keep(keep, seed, reference.model, folder / "dense") or {}
        if not result.kept:
            result.skipped = ("has nothing of the kind to keep", keep)
            return

    with _judged(steps, "command") as step:
        _run_command(step, result, folder / "dense", folder / "command")
    loaded = None
    if step.verdict == RIGHT:
        loaded = _read_everywhere(steps, "command", reference, folder / "command")
        format = MODEL_FORMATS.get(result.format, "e2m1")
        result.is_guessable = is_guessable(folder / "dense", format, result.embeddings)
        is_listed = reference.model.config.model_type in guessable_types(result.embeddings)
        if is_listed and not result.is_guessable:
            step.verdict, step.message = FAILED, "it goes by names that no longer tell enough"
    if loaded is not None:
        with _judged(steps, "resave") as step:
            loaded.save_pretrained(folder / "resave")
        if step.verdict == RIGHT:
            _read_everywhere(steps, "resave", reference, folder / "resave")
    if result.format != MIXED:
        _quantize_in_memory(result, reference, folder)
    for step in steps.values():
        _require_kept(step, result)


def _quantize_in_memory(result, reference, folder):
    steps, options = result.steps, {"format": result.format, "embeddings": result.embeddings}
    with _judged(steps, "quantize_") as step:
        model = copy.deepcopy(reference.model)
        try:
            names = tilewright.torch.quantize_(
                model, keep=result.kept.get("quantize_", ()), **options
            )
        except ValueError as error:
            if not re.search(_NOTHING_TO_PACK, str(error)):
                raise
            names = []
        if names:
            step.packed = reference.compare(model)
            step.share = reference.share(step.packed)
            model.save_pretrained(folder / "quantize_")
        else:
            step.verdict = NOTHING_TO_PACK
    if step.verdict == RIGHT:
        _read_everywhere(steps, "quantize_", reference, folder / "quantize_")

    by_command = steps.get("command/tilewright", steps["command"])
    if {by_command.verdict, step.verdict} <= {RIGHT, NOTHING_TO_PACK}:
        result.same_layers = by_command.packed == step.packed


def round_trip(model_type, folder, keep=None, seed=0, format="mxfp4", embeddings=False):
    """Works in `folder`. `keep` is what stays dense: "experts", a "layer" inside the blocks that
    `seed` picks (a renamed one, if there is any), or one with a stored name such as "query"."""
    result = Result(model_type, format, embeddings)
    if reference := dense_reference(result, folder / "dense"):
        pack_and_load(result, reference, folder, keep, seed)
    return result
