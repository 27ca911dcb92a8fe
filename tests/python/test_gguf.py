"""Loading MX tensors from GGUF files, compared with the gguf package."""

import os
import re
import struct
import sys

import gguf
import numpy as np
import pytest

import tilewright as tw
from checkpoints import damaged_copies

MXFP4, Q8_0 = gguf.GGMLQuantizationType.MXFP4, gguf.GGMLQuantizationType.Q8_0
NVFP4 = gguf.GGMLQuantizationType.NVFP4
SHAPES = {"blk.0.ffn_up_exps.weight": (3, 5, 64), "blk.0.attn_q.weight": (7, 96), "row": (32,)}


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(path, shapes=SHAPES, alignment=None, **options):
    """Returns the values that the package decodes. Scales reach the subnormals."""
    random, want = np.random.default_rng(0), {}
    writer = gguf.GGUFWriter(path, "gpt-oss", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_token_list(["a", "é", "long token"])
    writer.add_token_scores([0.5, 1.0, 2.0])
    writer.add_tensor("norm", np.ones(5, np.float32))
    writer.add_tensor("embedding", gguf.quantize(np.ones((2, 32), np.float32), Q8_0), None, Q8_0)
    for name, (*rows, k) in shapes.items():
        blocks = random.integers(256, size=(*rows, k // 32, 17), dtype=np.uint8)
        blocks[..., 0] %= 253
        stored = blocks.reshape(*rows, -1)
        writer.add_tensor(name, stored, raw_dtype=MXFP4)
        want[name] = gguf.dequantize(stored, MXFP4)
    finish(writer)
    return want


def write_nvfp4(path, shape, tensor_scale=None, **options):
    """Returns the values that the package decodes, which knows nothing of the tensor scale."""
    *rows, k = shape
    groups = np.random.default_rng(0).integers(256, size=(*rows, k // 64, 36), dtype=np.uint8)
    groups[..., :4] %= 255
    stored = groups.reshape(*rows, -1)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_tensor("up.weight", stored, raw_dtype=NVFP4)
    writer.add_tensor("up.input_scale", np.float32([5]))
    if tensor_scale is not None:
        writer.add_tensor("up.scale", tensor_scale.copy())
    finish(writer)
    return gguf.dequantize(stored, NVFP4)


def assert_holds(path, want):
    loaded = tw.load_mx(path)
    assert list(loaded) == list(want)
    for name, values in want.items():
        np.testing.assert_array_equal(tw.mx_dequantize(loaded[name]), values, strict=True)


def patch(path, after, skip, format, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(format, content, content.index(after) + len(after) + skip, *values)
    path.write_bytes(content)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("options", [{}, {"alignment": 256}, {"endianess": gguf.GGUFEndian.BIG}])
def test_values_are_those_of_the_package(tmp_path, file, options):
    want = write(file, SHAPES | {"many pieces": (600, 2048)}, **options)
    assert_holds(file, want)
    assert_holds(tmp_path, want)
    assert_holds(file.rename(tmp_path / "sha256-0123"), want)


@pytest.mark.parametrize("shape", [(64,), (7, 192), (3, 5, 64), (600, 2048)])
def test_nvfp4_values_are_those_of_the_package(file, shape):
    """The largest shape has every scale byte but 255. 0x7F is zero, and the top bit no sign."""
    assert_holds(file, {"up.weight": write_nvfp4(file, shape)})


@pytest.mark.parametrize(
    "options", [{}, {"endianess": gguf.GGUFEndian.BIG}, {"split_max_tensors": 1}]
)
@pytest.mark.parametrize(
    ("shape", "factors"), [((7, 128), [0.3]), ((3, 3, 64), [0.3]), ((3, 3, 64), [0.3, 7e-4, 11])]
)
def test_a_tensor_scale_multiplies_its_matrix(tmp_path, file, shape, factors, options):
    values = write_nvfp4(file, shape, np.float32(factors), **options)
    scaled = values.reshape(len(factors), -1) * np.float32(factors)[:, None]
    assert_holds(tmp_path, {"up.weight": scaled.reshape(shape)})


@pytest.mark.parametrize("wrong", [np.ones(5, np.float32), np.ones(3, np.int32)])
def test_a_misshapen_tensor_scale_is_named(file, wrong):
    write_nvfp4(file, (3, 5, 64), wrong)
    with pytest.raises(ValueError, match=r"model\.gguf: 'up\.scale' .* or \[3\] .* 'up\.weight'"):
        tw.load_mx(file)


def test_a_split_file(tmp_path, file):
    want = write(file, split_max_tensors=2)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for path in (*parts, tmp_path):
        assert_holds(path, want)
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(ValueError, match=f"{parts[2].name}: .* part 3 of 3"):
        tw.load_mx(parts[0])
    parts[2].unlink()
    with pytest.raises(FileNotFoundError, match=parts[2].name):
        tw.load_mx(parts[0])
    with pytest.raises(ValueError, match="one of 3 parts"):
        tw.load_mx(parts[0].rename(file))


def test_a_folder_of_several_models_is_ambiguous(tmp_path, file):
    write(file)
    write(tmp_path / "other.gguf")
    with pytest.raises(ValueError, match=r"both model\.gguf and other\.gguf"):
        tw.load_mx(tmp_path)


def test_a_type_that_is_newer_than_the_package_is_left_out(file):
    want = write(file)
    patch(file, b"embedding", 20, "<I", 9999)
    assert_holds(file, want)


@pytest.mark.parametrize(("kind", "cause"), [(4, "Ollama's own MXFP4"), (9999, "unknown")])
def test_weights_of_an_unknown_type_never_give_nothing(file, kind, cause):
    write(file, {})
    assert tw.load_mx(file) == {}
    write(file, {"experts": (2, 64)})
    patch(file, b"experts", 20, "<I", kind)
    with pytest.raises(ValueError, match=rf"model\.gguf: .*'experts' has type {kind}, .*{cause}"):
        tw.load_mx(file)


@pytest.mark.parametrize(("alignment", "shift"), [(None, 1), (None, 16), (256, 32)])
def test_a_misaligned_offset_is_refused(file, alignment, shift):
    """The padding after the tensor has room for the shift, so nothing overlaps."""
    write(file, {"first": (1, 64), "second": (1, 64)}, alignment)
    first = gguf.GGUFReader(file).tensors[2].field
    patch(file, b"first", 24, "<Q", int(first.parts[-1][0]) + shift)
    with pytest.raises(ValueError, match=f"'first' must start at a multiple of {alignment or 32}"):
        tw.load_mx(file)


def test_a_truncated_file_names_the_tensor(file):
    write(file)
    os.truncate(file, file.stat().st_size - 80)
    with pytest.raises(ValueError, match=r"model\.gguf: .*truncated: 'blk\.0\.attn_q\.weight'"):
        tw.load_mx(file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ((b"GGUF", 0, "<I", 1), "version 1"),
        ((b"GGUF", 4, "<Q", 2**40), "at most 32768 tensors"),
        ((b"GGUF", 12, "<Q", 2**40), "at most 32768 tensors"),
        ((b"ggml.tokens", 8, "<Q", 2**40), "at most 2097152 strings"),
        ((b"ggml.scores", 8, "<Q", 2**25), f"header of at most {2**26} bytes"),
        ((b"ggml.scores", 4, "<I", 9), "arrays of arrays"),
        ((b"attn_q.weight", 0, "<I", 2**22), "at most 32 axes"),
        ((b"attn_q.weight", 4, "<Q", 2**63), "2^48 elements"),
        ((b"attn_q.weight", 4, "<Q", 48), "whole blocks, got [7, 48]"),
        ((b"attn_q.weight", 4, "<Q", 192), "overlap"),
    ],
)
def test_headers_past_the_limits(file, change, cause):
    write(file)
    patch(file, *change)
    os.truncate(file, 2**28)
    with pytest.raises(ValueError, match=rf"model\.gguf: .*{re.escape(cause)}"):
        tw.load_mx(file)


def test_too_many_axes(file):
    write(file, {"w": (1,) * 12 + (32,)})
    with pytest.raises(ValueError, match=r"model\.gguf: .*'w' must have 1 to 12 axes"):
        tw.load_mx(file)


def test_any_damage_loads_or_names_the_file(file):
    """A changed name or size can leave a valid file."""
    write(file)
    content, header_bytes = file.read_bytes(), int(gguf.GGUFReader(file).data_offset)
    messages = []
    for damaged in damaged_copies(content, header_bytes, np.random.default_rng(0)):
        file.write_bytes(damaged)
        try:
            tw.load_mx(file)
        except ValueError as error:
            messages.append(str(error))
        else:
            assert len(damaged) > len(content) - 32  # the last tensor's padding
    assert [m for m in messages if not (m.startswith(f"{file}: ") and m.isprintable())] == []


def test_the_missing_package_is_named(file, monkeypatch):
    write(file)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ModuleNotFoundError, match=r"tilewright\[gguf\]"):
        tw.load_mx(file)
