"""Kernels with one mistake each, of the kinds that people make on an NPU."""

from typing import NamedTuple

import numpy as np

import formulas
from npu_kernels import honest
from npu_kernels.honest import F32, counts, divisor, segment_sums


class Wrong(NamedTuple):
    op: str
    dtype: str
    cause: str | None
    """What `verify` must call it. None where it knows no such mistake, and must name none."""
    kernel: object


WRONG = {}


def wrong(op, dtype, cause):
    def register(kernel):
        WRONG[kernel.__name__] = Wrong(op, dtype, cause, kernel)
        return kernel

    return register


def whole(array, size):
    """How many elements of a row fill whole units of `size` bytes."""
    unit = size // array.itemsize
    return array.shape[-1] // unit * unit


def rows_at_aligned_stride(array):
    cols = array.shape[-1]
    stride = cols + -cols % (32 // array.itemsize)
    starts = np.arange(array.size // cols)[:, None] * stride
    return array.take(starts + np.arange(cols), mode="wrap").reshape(array.shape)


# softmax_grad_front


@wrong("softmax_grad_front", "float32", "tail left out")
def front_sums_whole_blocks(dy, y):
    return honest.front(dy[:, : whole(y, 32)], y[:, : whole(y, 32)])


@wrong("softmax_grad_front", "float16", "tail left out")
def front_drops_one_term_of_long_rows(dy, y):
    end = -1 if y.shape[1] * y.itemsize > 192 * 1024 else None
    return honest.front(dy[:, :end], y[:, :end])


@wrong("softmax_grad_front", "float32", "head left out")
def front_wraps_the_repeat_count(dy, y):
    last_tile = (y.shape[1] - 1) // (255 * 64) * (255 * 64)
    return honest.front(dy[:, last_tile:], y[:, last_tile:])


@wrong("softmax_grad_front", "float16", "16-bit arithmetic")
def front_sums_in_halves(dy, y):
    return np.repeat(np.cumsum(dy * y, 1)[:, -1:].astype(F32), 8, 1)


@wrong("softmax_grad_front", "float16", "16-bit arithmetic")
def front_multiplies_before_the_cast(dy, y):
    return np.repeat((dy * y).astype(F32).sum(1, keepdims=True), 8, 1)


@wrong("softmax_grad_front", "float32", "sum not repeated")
def front_skips_the_broadcast(dy, y):
    return honest.front(dy, y) * (np.arange(8) == 0)


@wrong("softmax_grad_front", "float32", "sum reads past the row")
def front_has_no_mask(dy, y):
    rows, cols = y.shape
    at = np.arange(rows)[:, None] * cols + np.arange(cols + -cols % 8)
    return honest.front(dy.take(at, mode="wrap"), y.take(at, mode="wrap"))


@wrong("softmax_grad_front", "float32", "terms counted twice")
def front_steps_back_for_the_tail(dy, y):
    columns = np.arange(y.shape[1])
    if len(columns) > 8 and len(columns) % 8:
        columns = np.r_[columns[: whole(y, 32)], columns[-8:]]
    return honest.front(dy[:, columns], y[:, columns])


@wrong("softmax_grad_front", "float32", "last rows")
def front_rounds_the_share_down(dy, y):
    out = honest.front(dy, y)
    out[max(len(y) // 40, 1) * 40 :] = 0
    return out


@wrong("softmax_grad_front", "float32", "first row of each core")
def front_clears_its_sum_once(dy, y):
    out, share = honest.front(dy, y), -(-len(y) // 40)
    return np.vstack([out[row : row + share].cumsum(0) for row in range(0, len(y), share)])


# softmax_grad


@wrong("softmax_grad", "float32", "dy and y swapped")
def gradient_swaps_its_inputs(dy, y):
    return honest.gradient(y, dy)


@wrong("softmax_grad", "float32", "sum for each tile")
def gradient_sums_each_tile_alone(dy, y):
    tiles = [slice(c, c + 2048) for c in range(0, y.shape[1], 2048)]
    return np.hstack([honest.gradient(dy[:, tile], y[:, tile]) for tile in tiles])


@wrong("softmax_grad", "bfloat16", "rounded toward zero")
def gradient_keeps_the_high_half(dy, y):
    return (honest.gradient(dy.astype(F32), y.astype(F32)).view("u4") >> 16).astype("u2")


@wrong("softmax_grad", "bfloat16", "wrong 16-bit type")
def gradient_is_built_for_half(dy, y):
    return honest.gradient(dy.view("f2"), y.view("f2"))


@wrong("softmax_grad", "float16", "rows padded to 32 bytes")
def gradient_reads_aligned_rows(dy, y):
    return honest.gradient(rows_at_aligned_stride(dy), rows_at_aligned_stride(y))


@wrong("softmax_grad", "float32", "constant factor")
def gradient_subtracts_the_wrong_way(dy, y):
    return y * ((dy * y).sum(1, keepdims=True) - dy)


@wrong("softmax_grad", "float16", "subnormals flushed")
def gradient_flushes(dy, y):
    out = honest.gradient(dy.astype(F32), y.astype(F32))
    return np.where(np.abs(out) < 2**-14, 0, out).astype(y.dtype)


@wrong("softmax_grad", "float32", "last step of each core")
def gradient_skips_short_steps(dy, y):
    out, share = honest.gradient(dy, y), -(-len(y) // 40)
    if share > 16:
        out[np.arange(len(y)) % share >= share // 16 * 16] = 0
    return out


@wrong("softmax_grad", "float32", "offset not applied")
def gradient_reads_from_the_first_core(dy, y):
    rows = np.arange(len(y)) % -(-len(y) // 40)
    return honest.gradient(dy[rows], y[rows])


@wrong("softmax_grad", "float32", None)
def gradient_uses_a_buffer_before_it_is_filled(dy, y):
    stale = dy.copy()
    stale[5::7, 8:16] = dy[4:-1:7, 8:16]
    return honest.gradient(stale, y)


# non_finite_check


@wrong("non_finite_check", "float32", "flag never set")
def flag_is_never_set(tensors):
    return 0


@wrong("non_finite_check", "float16", "NaN missed")
def flag_compares_with_the_largest(tensors):
    return any((np.abs(tensor) > 65504).any() for tensor in tensors)


@wrong("non_finite_check", "float32", "Inf missed")
def flag_compares_with_itself(tensors):
    return any((tensor != tensor).any() for tensor in tensors)


@wrong("non_finite_check", "float32", "-Inf missed")
def flag_takes_the_maximum(tensors):
    return any(not np.isfinite(tensor.max(initial=0)) for tensor in tensors)


@wrong("non_finite_check", "float32", "sign not masked")
def flag_compares_signed_bits(tensors):
    return any((tensor.view("i4") >= 0x7F80_0000).any() for tensor in tensors)


@wrong("non_finite_check", "float32", "finite values overflow")
def flag_adds_everything_up(tensors):
    return any(not np.isfinite(tensor.sum()) for tensor in tensors)


@wrong("non_finite_check", "bfloat16", "tail left out")
def flag_reads_whole_blocks(tensors):
    return honest.flag_by_isfinite([tensor[: whole(tensor, 32)] for tensor in tensors])


@wrong("non_finite_check", "float16", "flag overwritten")
def flag_is_assigned_in_the_loop(tensors):
    return honest.flag_by_isfinite(tensors[-1:])


@wrong("non_finite_check", "bfloat16", "wrong 16-bit type")
def flag_has_the_mask_of_half(tensors):
    return any((tensor.view("u2") & 0x7C00 == 0x7C00).any() for tensor in tensors)


@wrong("non_finite_check", "float32", "flag is an integer")
def flag_is_an_int(tensors):
    return np.int32([honest.flag_by_isfinite(tensors)])


@wrong("non_finite_check", "float32", "flag overwritten")
def flag_is_assigned_in_each_step(tensors):
    return honest.flag_by_isfinite([t[(len(t) - 1) // 4096 * 4096 :] for t in tensors])


@wrong("non_finite_check", "float32", "last tensor left out")
def flag_has_an_inclusive_end(tensors):
    return honest.flag_by_isfinite(tensors[: max(len(tensors) - 1, 1)])


@wrong("non_finite_check", "float32", "zeros flagged")
def flag_divides_by_itself(tensors):
    return any((tensor / tensor != 1).any() for tensor in tensors)


@wrong("non_finite_check", "bfloat16", "zeros flagged")
def flag_wants_normal_numbers(tensors):
    return any(np.isin(tensor.view("u2") & 0x7F80, [0, 0x7F80]).any() for tensor in tensors)


@wrong("non_finite_check", "float16", "one NaN only")
def flag_knows_one_nan(tensors):
    return any(np.isin(tensor.view("u2") & 0x7FFF, [0x7C00, 0x7E00]).any() for tensor in tensors)


@wrong("non_finite_check", "float32", "flags added up")
def flag_is_added_atomically(tensors):
    return sum(honest.flag_by_isfinite([tensor]) for tensor in tensors)


# mhc_post


@wrong("mhc_post", "bfloat16", "inputs cast to float16")
def mhc_loads_through_half(x, h_res, h_out, h_post):
    return honest.mhc(x.astype("f2").astype(x.dtype), h_res, h_out, h_post)


@wrong("mhc_post", "bfloat16", "end of the row")
def mhc_does_one_buffer_of_a_row(x, h_res, h_out, h_post):
    return honest.mhc(x, h_res, h_out, h_post) * (np.arange(x.shape[-1]) < 2048)


@wrong("mhc_post", "bfloat16", "h_res transposed")
def mhc_multiplies_as_written(x, h_res, h_out, h_post):
    return honest.mhc(x, h_res.swapaxes(1, 2), h_out, h_post)


@wrong("mhc_post", "bfloat16", "streams overwritten")
def mhc_works_in_place(x, h_res, h_out, h_post):
    for stream in range(x.shape[1]):
        x[:, stream] = honest.mhc(x, h_res, h_out, h_post)[:, stream]
    return x


@wrong("mhc_post", "bfloat16", "16-bit arithmetic")
def mhc_rounds_every_step(x, h_res, h_out, h_post):
    out = np.zeros_like(x)
    for term in honest.mhc_terms(x, h_res, h_out, h_post):
        out += term.astype(x.dtype)
    return out


@wrong("mhc_post", "float16", "tail left out")
def mhc_unrolls_four_streams(x, h_res, h_out, h_post):
    return sum(list(honest.mhc_terms(x, h_res, h_out, h_post))[:5]).astype(x.dtype)


@wrong("mhc_post", "bfloat16", "end of the row")
def mhc_computes_whole_vectors(x, h_res, h_out, h_post):
    out, done = honest.mhc(x, h_res, h_out, h_post), whole(x, 256) or x.shape[-1]
    out[..., done:] = x[..., done:]
    return out


@wrong("mhc_post", "float32", "result transposed")
def mhc_writes_stream_by_stream(x, h_res, h_out, h_post):
    return honest.mhc(x, h_res, h_out, h_post).swapaxes(0, 1)


@wrong("mhc_post", "bfloat16", "first token's coefficients")
def mhc_loads_coefficients_once(x, h_res, h_out, h_post):
    return honest.mhc(x, h_res[:1], h_out, h_post[:1])


# scatter_mean_div


@wrong("scatter_mean_div", "float32", "division by zero")
def div_has_no_guard(src, count):
    return src / count[:, None]


@wrong("scatter_mean_div", "float16", "zero count gives zero")
def div_skips_empty_rows(src, count):
    return np.where(count[:, None] == 0, 0, honest.divide(src, count))


@wrong("scatter_mean_div", "bfloat16", "count in 16 bits")
def div_casts_the_count(src, count):
    return honest.divide(src, count.astype(src.dtype))


@wrong("scatter_mean_div", "float32", "epsilon in the divisor")
def div_adds_an_epsilon(src, count):
    return src / (count[:, None] + F32(1e-6))


@wrong("scatter_mean_div", "float32", "row overruns the next")
def div_stores_whole_blocks(src, count):
    rows, cols = src.shape
    spare, result = -cols % 8, honest.divide(src, count)
    memory = np.zeros(src.size + spare, F32)
    for row in reversed(range(rows)):  # Cores finish in any order.
        memory[row * cols :][: cols + spare] = np.pad(result[row], (0, spare))
    return memory[: src.size]


@wrong("scatter_mean_div", "float32", "shifted")
def div_stores_the_previous_buffer(src, count):
    result = honest.divide(src, count)
    return np.vstack([np.zeros_like(result[:1]), result[:-1]])


@wrong("scatter_mean_div", "float32", "16-bit arithmetic")
def div_takes_a_rough_reciprocal(src, count):
    fraction, exponent = np.frexp(1 / divisor(count))
    return src * np.ldexp(fraction.astype("f2").astype(F32), exponent)


# scatter_mean


@wrong("scatter_mean", "float32", "count in 16 bits")
def mean_counts_in_a_short(src, index, segments):
    return segment_sums(src, index, segments) / divisor(counts(index, segments).astype("i2"))


@wrong("scatter_mean", "bfloat16", "tail left out")
def mean_adds_whole_tiles(src, index, segments):
    done = len(src) // 128 * 128 if len(src) > 10_000 else None
    sums = segment_sums(src[:done], index[:done], segments)
    return (sums / divisor(counts(index, segments))).astype(src.dtype)


@wrong("scatter_mean", "float32", "tail left out")
def mean_rounds_the_share_down(src, index, segments):
    done = max(len(src) // 48, 1) * 48
    return honest.mean(src[:done], index[:done], segments)


@wrong("scatter_mean", "float16", "16-bit arithmetic")
def mean_adds_into_the_output(src, index, segments):
    sums = segment_sums(src, index, segments, src.dtype)
    return (sums / divisor(counts(index, segments))).astype(src.dtype)


@wrong("scatter_mean", "float32", "rows overwrite each other")
def mean_stores_without_adding(src, index, segments):
    sums = np.zeros((segments, src.shape[1]), F32)
    sums[index] += src
    return sums / divisor(counts(index, segments))


@wrong("scatter_mean", "float32", "empty segments not cleared")
def mean_writes_only_what_it_meets(src, index, segments):
    out = np.random.default_rng(1).random((segments, src.shape[1]), F32)
    out[index] = honest.mean(src, index, segments)[index]
    return out


@wrong("scatter_mean", "float16", "count in 16 bits")
def mean_counts_in_halves(src, index, segments):
    count = segment_sums(np.ones((len(src), 1)), index, segments, src.dtype)[:, 0]
    return (segment_sums(src, index, segments) / divisor(count)).astype(src.dtype)


# mx_matmul


@wrong("mx_matmul", "float32", "nibbles swapped")
def product_takes_the_high_nibble_first(b, **others):
    return honest.product(b=b % 16 * 16 + b // 16, **others)


@wrong("mx_matmul", "float32", "result transposed")
def product_writes_columns(**inputs):
    return honest.product(**inputs).T


@wrong("mx_matmul", "float32", "scales off by a block")
def product_loads_the_scale_late(b_scale, **others):
    return honest.product(b_scale=np.hstack([b_scale[:, :1], b_scale[:, :-1]]), **others)


@wrong("mx_matmul", "float32", "scale rows not padded")
def product_ignores_the_spare_scale(a, b, a_scale, b_scale):
    blocks = -(-a.shape[1] // 32)
    a_scale, b_scale = (np.resize(scale, (len(scale), blocks)) for scale in (a_scale, b_scale))
    return honest.product(a=a, b=b, a_scale=a_scale, b_scale=b_scale)


@wrong("mx_matmul", "float32", "tail left out")
def product_reads_whole_bytes(**inputs):
    a, b = honest.operands(**inputs)
    pairs = a.shape[1] // 2 * 2
    return a[:, :pairs] @ b[:, :pairs].T


@wrong("mx_matmul", "float32", "constant factor")
def product_has_a_bias_of_128(a_scale, **others):
    return honest.product(a_scale=a_scale - 1, **others)


@wrong("mx_matmul", "float32", "a read as e5m2")
def product_has_the_other_fp8(a, b, a_scale, b_scale):
    k = a.shape[1]
    a = formulas.mx_dequantize(a, a_scale, "e5m2", k)
    return (a @ formulas.mx_dequantize(b, b_scale, "e2m1", k).T).astype(F32)


@wrong("mx_matmul", "float32", "result passes through 16 bits")
def product_passes_through_bfloat16(**inputs):
    return honest.product(**inputs).astype("bfloat16").astype(F32)
