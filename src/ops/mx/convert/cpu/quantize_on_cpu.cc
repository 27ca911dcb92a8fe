// Carries out mx_quantize on the CPU.
#include <atomic>
#include <cstring>

#include "cpu/call.h"
#include "ops/mx/convert/convert_plan.h"
#include "ops/mx/convert/cpu/quantize_kernels.h"

namespace tilewright::mx {

using namespace on_cpu;

namespace {

/// Calls `body(matrix, part)` for the part of each tile that lies in each matrix.
template <class Body>
void for_each_part(const RowPlan& plan, int64_t matrix_rows, const Body& body) {
  cpu::for_each_tile(plan, [&](int64_t, Tile tile) {
    for (int64_t row = tile.rows.begin; row < tile.rows.end;) {
      const int64_t matrix = row / matrix_rows;
      const int64_t end = std::min((matrix + 1) * matrix_rows, tile.rows.end);
      body(matrix, Tile{{row, end}, tile.cols});
      row = end;
    }
  });
}

/// Atomically sets `shared` to the larger of itself and `value`.
void raise_to(float& shared, float value) {
  const std::atomic_ref<float> largest(shared);
  float seen = largest.load(std::memory_order_relaxed);
  while (seen < value && !largest.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

template <class T>
float nearest(float value) {
  if constexpr (std::is_same_v<T, float>) return value;
  constexpr FloatFormat format = std::is_same_v<T, Half> ? formats::float16 : formats::bfloat16;
  return static_cast<float>(format.decode(format.encode(value)));
}

/// Quantises to a format with a tensor scale. This reads x twice, since no block can be encoded
/// until the largest magnitude of its matrix is known.
void quantize_matrices(cpu::Call& call, const QuantizeOperands& operands, const RowPlan& plan,
                       int64_t matrix_rows, const MutableTensorView& tensor_scale) {
  const QuantizeKernels& kernels = call.kernels<QuantizeKernels>();
  const int64_t matrices = element_count(tensor_scale);
  const MutableTensorView out = call.output(tensor_scale, tensor_scale.rank());
  float* largest = call.scratch().take<float>(matrices);
  auto* globals = call.scratch().take<GlobalScale>(matrices);

  std::fill_n(largest, matrices, 0.0F);
  for_each_part(plan, matrix_rows, [&](int64_t matrix, Tile part) {
    raise_to(largest[matrix], kernels.largest_magnitude(operands, part));
  });

  with_float_type(operands.dtype, [&]<class T>() {
    const float range = scaled_range(operands.format);
    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      globals[matrix] = choose_global_scale<T>(largest[matrix], range, nearest<T>);
      const float reciprocal = 1 / globals[matrix].value;
      std::memcpy(advanced(out.data, matrix * bytes_of<float>), &reciprocal, sizeof reciprocal);
    }
  });
  for_each_part(plan, matrix_rows, [&](int64_t matrix, Tile part) {
    kernels.quantize(operands, part, globals[matrix]);
  });
}

}  // namespace

void run_quantize(cpu::Call& call, const TensorView& x, const MutableMXTensor& out,
                  ScaleRounding rounding) {
  const int last = x.rank() - 1;
  const int64_t k = x.shape[last];
  const MutableTensorView data = call.output(out.data, 1);
  const MutableTensorView scale = call.output(narrowed(out.scale, block_count(out.format, k)), 1);
  const TensorView values = call.input(x, 1);
  const QuantizeOperands operands{
      .dtype = x.dtype,
      .x = Rows(values, last),
      .format = out.format,
      .rounding = rounding,
      .data = MutableRows(data, last),
      .scale = MutableRows(scale, last),
      .rows_join = k % describe(out.format).block == 0 && is_dense(values) && is_dense(data) &&
                   is_dense(scale),
  };
  const RowPlan plan = make_conversion_plan(quantize_name, product(slice(x.shape, 0, last)), k,
                                            x.dtype, call.hardware(2 * byte_count(x)));
  if (out.tensor_scale) {
    quantize_matrices(call, operands, plan, matrix_rows(x), *out.tensor_scale);
  } else {
    const QuantizeKernels& kernels = call.kernels<QuantizeKernels>();
    cpu::for_each_tile(plan, [&](int64_t, Tile tile) { kernels.quantize(operands, tile, {}); });
  }
}

}  // namespace tilewright::mx
