// Reading and checking labels of any type.
#pragma once

#include <optional>

#include "common/simd.h"

namespace hpkern::loss {

inline constexpr int kNoLabel = -1;

// Calls body.operator()<L>() with the type of the labels.
template <class Body>
void dispatch_labels(DType dtype, Body body) {
  if (dtype == DType::kUInt8) return body.template operator()<uint8_t>();
  if (dtype == DType::kInt16) return body.template operator()<int16_t>();
  if (dtype == DType::kInt32) return body.template operator()<int32_t>();
  if (dtype == DType::kInt64) return body.template operator()<int64_t>();
  dispatch_real(dtype, body);
}

// Writes each label as an R, or kNoLabel if it is no class or is ignored. Returns false if a label
// is neither a class nor `ignore_index`.
template <class L, class R>
bool read_labels(const L* source, int64_t count, int64_t classes,
                 std::optional<int64_t> ignore_index, R* target) {
  using Wide = std::conditional_t<sizeof(L) < 4, int32_t, L>;
  const Wide end = classes, ignored = ignore_index.value_or(0);
  // An index that an integer type cannot hold matches no label. A float type rounds it.
  const bool fits = std::is_floating_point_v<L> || ignored == ignore_index;
  const int can_ignore = ignore_index && fits ? -1 : 0;  // a mask
  constexpr int kLanes = simd::kLanes<Wide>;
  decltype(simd::Vec<Wide>{} < 0) unknown{};

  simd::for_each_vector<kLanes>(0, count, [&]<int N>(int64_t i) HPKERN_INLINE_LAMBDA {
    using Labels = simd::Vec<Wide, N>;
    Labels label;
    if constexpr (std::is_same_v<L, uint8_t>) {
      label = simd::bit_cast<int32_t>(simd::load_bytes<N>(source + i));
    } else {
      label = simd::convert<Wide>(simd::read<simd::Vec<L, N>>(source + i));
    }
    const auto kept = ~((label == ignored) & can_ignore);
    const auto in_range = (label >= 0) & (label < end);
    const auto whole = simd::convert<int32_t>(kept & in_range ? label : Labels{} + kNoLabel);
    simd::store(target + i, simd::convert<R>(whole));

    auto is_class = in_range;
    if constexpr (std::is_floating_point_v<L>) is_class &= simd::convert<L>(whole) == label;
    const auto faults = kept & ~is_class;
    unknown |= simd::read<decltype(unknown), sizeof faults>(&faults);
  });
  return simd::sum(unknown) == 0;
}

}  // namespace hpkern::loss
