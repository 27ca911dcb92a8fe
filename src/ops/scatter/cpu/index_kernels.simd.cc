// Finds in one pass an index's largest entry, whether any is negative, and whether it is sorted.
// Also adds offsets to an index.
#include "ops/scatter/cpu/index_kernels.h"

#include "cpu/simd/simd.h"

namespace tilewright::scatter::on_cpu {
namespace {

using namespace simd;

template <class T>
IndexFacts survey(const T* index, int64_t count) {
  constexpr int step = vector_bytes / bytes_of<T>;
  using Values = Vector<T, step>;
  using Bits = Vector<std::make_unsigned_t<T>, step>;

  // A negative entry sets a sign bit in `signs`, and an entry greater than the next sets one in
  // `falls`.
  Values largest[2] = {Values{} - 1, Values{} - 1};
  Values signs{};
  Values falls{};
  int64_t at = 0;
  for (; at + (2 * step) < count; at += 2 * step) {
    TILEWRIGHT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto values = load_vector<Values>(index + at + (i * step));
      largest[i] = max(largest[i], values);
      signs |= values;
      falls |= as<Values>(load_vector<Bits>(index + at + (i * step) + 1) - as<Bits>(values));
    }
  }

  IndexFacts facts;
  for (int lane = 0; lane < step; ++lane) {
    facts.largest = max<int64_t>(facts.largest, max(largest[0], largest[1])[lane]);
    facts.any_negative |= signs[lane] < 0;
    facts.sorted &= falls[lane] >= 0;
  }
  for (; at < count; ++at) {
    const auto value = load_vector<T>(index + at);
    facts.largest = max<int64_t>(facts.largest, value);
    facts.any_negative |= value < 0;
    facts.sorted &= at + 1 == count || value <= load_vector<T>(index + at + 1);
  }
  return facts;
}

template <class T>
void add_offsets(const T* index, const int64_t* offsets, int64_t count, int64_t* sums) {
  constexpr int step = vector_bytes / bytes_of<int64_t>;
  using Wide = Vector<int64_t, step>;
  const auto add = [](auto offset, auto entry) { return (offset + entry) | (entry >> 63); };
  const ReadAhead ahead;
  int64_t at = 0;
  for (; at + step <= count; at += step) {
    ahead.line(index + at);
    const Wide entries = __builtin_convertvector(load_vector<Vector<T, step>>(index + at), Wide);
    store_vector(sums + at, add(load_vector<Wide>(offsets + at), entries));
  }
  for (; at < count; ++at) sums[at] = add(offsets[at], int64_t{load_vector<T>(index + at)});
}

constexpr IndexKernels index_kernels{
    .survey =
        [](DType dtype, const void* index, int64_t count) {
          return with_index_type(
              dtype, [&]<class T>() { return survey(static_cast<const T*>(index), count); });
        },
    .add_offsets =
        [](DType dtype, const void* index, auto... rest) {
          with_index_type(dtype,
                          [&]<class T>() { add_offsets(static_cast<const T*>(index), rest...); });
        },
};

}  // namespace
}  // namespace tilewright::scatter::on_cpu

TILEWRIGHT_EXPORT_KERNELS(scatter::on_cpu::index_kernels);
