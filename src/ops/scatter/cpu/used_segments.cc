// Renumbers a sparse index with a hash table, and moves slices to and from compact tensors.
#include "ops/scatter/cpu/used_segments.h"

#include <bit>
#include <mutex>
#include <span>

#include "core/rows.h"
#include "cpu/copy.h"
#include "ops/scatter/cpu/index_groups.h"

namespace tilewright::scatter::on_cpu {
namespace {

/// Numbers the entries of one list in the order in which they first appear, so that a sorted list
/// stays sorted. `slots` is room for a hash table, whose size is a power of two. Returns how many
/// entries differ.
template <class T>
int64_t renumber(const T* index, std::span<int64_t> slots, std::span<int64_t> numbers,
                 int64_t* originals) {
  const auto slot_of = [shift = std::countl_zero(slots.size()) + 1](int64_t id) {
    // One multiplication alone would crowd the ids that are multiples of certain strides.
    constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    const std::uint64_t mixed = static_cast<std::uint64_t>(id) * golden_ratio;
    return ((mixed ^ (mixed >> 32)) * golden_ratio) >> shift;
  };
  std::ranges::fill(slots, -1);
  int64_t used = 0;
  for (std::size_t row = 0; row < numbers.size(); ++row) {
    const int64_t id = read<T>(index + row);
    std::size_t slot = slot_of(id);
    while (slots[slot] >= 0 && originals[slots[slot]] != id) slot = (slot + 1) & (slots.size() - 1);
    if (slots[slot] < 0) {
      originals[used] = id;
      slots[slot] = used++;
    }
    numbers[row] = slots[slot];
  }
  std::fill(originals + used, originals + numbers.size() + 1, -1);
  return used;
}

}  // namespace

UsedSegments::UsedSegments(cpu::Call& call, const Grouping& sparse)
    : call_(call),
      compact_(sparse),
      originals_(call.scratch().take<int64_t>(sparse.shape.length + 1, sparse.lists())) {
  const TensorView index = Groups(call, sparse).segments();
  const int64_t length = sparse.shape.length;
  const auto rows = static_cast<std::size_t>(length);
  const std::size_t table = std::bit_ceil((2 * rows) + 16);
  const Split split(sparse.lists(), call.hardware(4 * byte_count(index)).workers);
  const auto slots = call.worker_buffers<int64_t>(static_cast<int64_t>(table), split.workers);
  auto* numbers = call.scratch().take<int64_t>(length, sparse.lists());

  int64_t most_used = 0;
  std::mutex mutex;
  cpu::for_each_run(split, 1, [&](int64_t worker, Range lists) {
    int64_t used = 0;
    with_index_type(index.dtype, [&]<class T>() {
      for (int64_t list = lists.begin; list < lists.end; ++list) {
        used = std::max(used, renumber(static_cast<const T*>(index.data) + (list * length),
                                       {slots[worker], table}, {numbers + (list * length), rows},
                                       originals_ + (list * (length + 1))));
      }
    });
    const std::scoped_lock lock(mutex);
    most_used = std::max(most_used, used);
  });
  compact_.shape.segments = most_used + 1;
  compact_.index = {numbers, DType::int64, index.shape};
  compact_.plan.reset();
}

MutableTensorView UsedSegments::room_for(const TensorView& full) const {
  Dims shape = full.shape;
  shape[compact_.batch_axes] = compact_.shape.segments;
  return {call_.scratch().take<std::byte>(product(shape), size_of(full.dtype)), full.dtype, shape};
}

MutableTensorView UsedSegments::take(const TensorView& full) const {
  const MutableTensorView compact = room_for(full);
  move_slices<true>(compact, full);
  return compact;
}

void UsedSegments::put_back(const TensorView& compact, const MutableTensorView& full) const {
  move_slices<false>(compact, full);
}

void UsedSegments::expand(const TensorView& compact, const MutableTensorView& full) const {
  const TensorView all = in_memory_order(full);
  TensorView empty = all;
  empty.data = advanced(compact.data, byte_count(compact) - size_of(compact.dtype));
  for (int axis = 0; axis < empty.rank(); ++axis) empty.strides[axis] = 0;
  cpu::copy_strided(empty, {const_cast<void*>(all.data), all.dtype, all.shape, all.strides},
                    call_.hardware(byte_count(all)).workers);
  put_back(compact, full);
}

template <bool takes>
void UsedSegments::move_slices(const TensorView& compact, const TensorView& full) const {
  const Shape shape = compact_.shape;
  const int axis = compact_.batch_axes;
  const Dims row_axes = slice(all_axes(full.rank()), axis + 1, full.rank());
  const RowOffsets columns(permuted(full, row_axes), row_axes.size());
  const bool is_one_copy = shape.width > 1 && has_dense_tail(full, row_axes.size());
  const Rows batches(full, axis);
  const int64_t list_stride = compact_.lists() > 1 ? shape.length + 1 : 0;

  with_bits_type(full.dtype, [&]<class T>() {
    const auto move = [](T* in_compact, const std::byte* in_full, int64_t count) {
      const auto bytes = static_cast<std::size_t>(count) * sizeof(T);
      takes ? std::memcpy(static_cast<void*>(in_compact), in_full, bytes)
            : std::memcpy(const_cast<std::byte*>(in_full), in_compact, bytes);
    };
    const int64_t stride = full.strides[axis] * bytes_of<T>;
    const Split split(shape.batches * shape.segments,
                      call_.hardware(2 * byte_count(compact)).workers);
    cpu::for_each_run(split, 1, [&](int64_t, Range slices) {
      for (int64_t batch = slices.begin / shape.segments, next = slices.begin; next < slices.end;
           ++batch) {
        const std::byte* first = batches.at<std::byte>(batch);
        const int64_t* originals = originals_ + (batch * list_stride);
        for (const int64_t end = std::min((batch + 1) * shape.segments, slices.end); next < end;
             ++next) {
          T* slice = static_cast<T*>(const_cast<void*>(compact.data)) + (next * shape.width);
          const int64_t segment = originals[next - (batch * shape.segments)];
          if (segment < 0) {
            if (takes)
              std::memset(static_cast<void*>(slice), -1,
                          static_cast<std::size_t>(shape.width) * sizeof(T));
          } else if (is_one_copy) {
            move(slice, first + (segment * stride), shape.width);
          } else {
            for (int64_t col = 0; col < shape.width; ++col)
              move(slice + col, first + (segment * stride) + columns[col], 1);
          }
        }
      }
    });
  });
}

}  // namespace tilewright::scatter::on_cpu
