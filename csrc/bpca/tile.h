// Walking the windows of a volume where they lie, whatever its strides.
//
// The windows along the innermost axis are a row, which is cut into strips (see packing.h). A tile
// is a box of consecutive strips that a pass works on while they are in the L1 cache:
//
//              column 0  column 1  column 2  column 3
//     row 0  │ ░░░░░░░ │ ░░░░░░░ │ ░░░░░░░ │ ░░░░ │   segment 0: its windows reach above the volume
//     row 1  │ ░       │         │         │    ░ │ ┐
//     row 2  │ ░       │         │         │    ░ │ │ segment 1: all its lines are at the same
//     row 3  │ ░       │         │         │    ░ │ ┘ offsets from their strips
//              └ map 0 ┘└───── map 1 ─────┘└ map 2┘
//
// A window that reaches outside the volume (░) reads the nearest voxel instead. The passes' inner
// loops have no branch for that, because it is worked out beforehand:
//
//   - Along the row, each column has a `LaneMap`, which says what voxel each lane stands for. Only
//     the columns at a row's ends need maps of their own.
//   - Along the other axes, a tile is split into `Segment`s, each with a table of line offsets.
//
// The gradient of unpooling is read with the voxels beyond the last whole block, the remainder,
// added to the edge that they repeat: by the last column's map, and in the last windows' segments.
//
// A pass calls `start` and then `next` for each tile, and `read`, `write` or `add` within it.
#pragma once

#include "bpca/packing.h"

namespace hpkern::bpca {

// The element may lie outside the tensor, so its address is not formed as a pointer.
template <class T>
HPKERN_INLINE void prefetch(const T* values, int64_t index) {
  __builtin_prefetch(
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(values) + index * sizeof(T)));
}

// Consecutive tiles of one sample.
struct TileRange {
  int64_t sample, begin, end;
};

// Which voxels of its row a strip's lanes stand for.
template <class R>
struct LaneMap {
  Indices<R> filled;                // a mask of the lanes that hold a block
  Indices<R> gather;                // the voxel that each lane stands for
  Vec<R> weights;                   // of each lane along the row, if the windows are averaged
  std::vector<Indices<R>> scatter;  // the lanes that each voxel is the sum of, or -1
  int blocks, lanes, span;          // the span is in voxels
  int64_t first_window;
  bool is_gathered;  // whether it is read value by value, as taps reach unequally far outside
  bool is_in_order;  // whether `gather` leaves the lanes as they are
  int remainder;     // the voxels after the row's last block, which are added to...
  Indices<R> last;   // ...the lane of this mask

  // Their sum in that lane. further(n) is the line, loaded n voxels further along the row.
  template <class Load>
  HPKERN_INLINE Vec<R> remainder_from(Load further) const {
    Vec<R> sum = {};
    for (int voxels = 1; voxels <= remainder; ++voxels) sum += further(voxels);
    return last ? sum : 0;
  }
};

template <class R>
struct Strip {
  int index, first_block;  // within the tile
  const LaneMap<R>& map;
  const R* weights;  // of each line, or null
  bool is_copy;      // if so, it includes any remainder

  template <int Lines>
  HPKERN_INLINE void apply_weights(Vec<R> (&values)[Lines]) const {
    if (weights) [[unlikely]] {
      for (int i = 0; i < Lines; ++i) values[i] *= map.weights * weights[i];
    }
  }

  HPKERN_INLINE Vec<R> masked(Vec<R> values) const {
    return simd::bit_cast<R>(reinterpret_cast<Indices<R>>(values) & map.filled);
  }
};

template <class R>
class Tile {
 public:
  Tile(const Windows& x, const Packing<R>& packing, int max_strips);

  void start(TileRange run);
  bool next();  // moves to the range's next tile, if there is one

  // Calls body(strip, values) with `Lines` lines of each strip. Lanes that hold no block hold junk.
  template <class T, int Lines, class Body>
  HPKERN_INLINE void read(int first_line, Body body) {
    walk<T, Lines, Access::kRead>(first_line, [&](Strip<R> strip, auto line) HPKERN_INLINE_LAMBDA {
      Vec<R> values[Lines];
      for (int i = 0; i < Lines; ++i) values[i] = simd::load<kLanes<R>>(line(i));
      if (!strip.map.is_in_order) [[unlikely]] {
        for (int i = 0; i < Lines; ++i) values[i] = simd::permute(values[i], strip.map.gather);
      }
      if (strip.map.remainder && !strip.is_copy) [[unlikely]] {
        simd::unrolled<Lines>([&]<int I>() HPKERN_INLINE_LAMBDA {
          values[I] += strip.map.remainder_from([&](int voxels) HPKERN_INLINE_LAMBDA {
            return simd::load<kLanes<R>>(line(I) + voxels);
          });
        });
      }
      strip.apply_weights(values);
      body(strip, values);
    });
  }

  // Has body(strip, values) fill the lines, for blocks that tile a dense volume.
  template <class T, int Lines, class Body>
  HPKERN_INLINE void write(int first_line, Body body) {
    walk<T, Lines, Access::kWrite>(first_line, [&](Strip<R> strip, auto line) HPKERN_INLINE_LAMBDA {
      Vec<R> values[Lines];
      body(strip, values);
      simd::storing_first<T>(strip.map.span, [&](auto store) HPKERN_INLINE_LAMBDA {
        simd::unrolled<Lines>([&]<int I>() HPKERN_INLINE_LAMBDA { store(line(I), values[I]); });
      });
    });
  }

  // The same for any windows, by adding to the volume.
  template <int Lines, class Body>
  HPKERN_INLINE void add(int first_line, Body body) {
    walk<R, Lines, Access::kAdd>(first_line, [&](Strip<R> strip, auto line) HPKERN_INLINE_LAMBDA {
      Vec<R> values[Lines];
      body(strip, values);
      strip.apply_weights(values);
      if (!strip.map.is_in_order) {
        Vec<R> sums[Lines] = {};
        for (const Indices<R> lanes : strip.map.scatter) {
          for (int i = 0; i < Lines; ++i) {
            sums[i] += lanes < 0 ? 0 : simd::permute(values[i], lanes & (kLanes<R> - 1));
          }
        }
        for (int i = 0; i < Lines; ++i) values[i] = sums[i];
      }
      simd::storing_first<R>(strip.map.span, [&](auto store) HPKERN_INLINE_LAMBDA {
        simd::unrolled<Lines>([&]<int I>() HPKERN_INLINE_LAMBDA {
          store(line(I), values[I] + simd::load<kLanes<R>>(line(I)));
        });
      });
    });
  }

  // One line of the tile's first, middle or last strip, for `halves` of 0, 1 or 2.
  template <class T>
  Vec<R> peek(int line, int halves) const {
    const Segment& segment = halves ? segments_.back() : segments_.front();
    const StripOffset& at = strips_[segment.first_offset + (segment.strips - 1) * halves / 2];
    return simd::permute(fetch<T>(segment, at, line), at.map->gather);
  }

  int64_t tiles_per_sample;
  int64_t sample = 0, first_block = 0;
  int strips = 0, blocks = 0;

 private:
  enum class Access { kRead, kWrite, kAdd };

  // The windows from `first_inside` to `end_inside` lie inside the volume, have equal weights, and
  // take none of the `remainder`: the voxels that are added to the last window's last tap.
  struct Axis : Windows::Axis {
    int64_t count, remainder, first_inside, end_inside;

    Axis() = default;
    Axis(const Windows::Axis& axis, int64_t count, const Windows& x);
    bool holds(int64_t window) const { return first_inside <= window && window < end_inside; }
    int64_t origin(int64_t window) const { return (window * step - padding) * stride; }
    // Where a window's tap lies, or the nearest voxel if that is outside.
    int64_t voxel(int64_t window, int64_t tap) const {
      return std::clamp<int64_t>(window * step - padding + tap * dilation, 0, size - 1);
    }
    R weight(int64_t window, int64_t tap) const;
  };

  // Where a strip lies within its segment.
  struct StripOffset {
    int64_t offset;
    const LaneMap<R>* map;
    int first_block;
  };

  // Consecutive strips of a tile that share a table of line offsets, which begins at
  // `tables_[table]`. The strips' own offsets begin at `strips_[first_offset]`, and count from the
  // volume's element `start`.
  struct Segment {
    int64_t start;
    int strips, first_offset, table, first_strip, first_block;
    int edges;  // a bit for each outer axis whose remainder it takes
  };

  LaneMap<R> lane_map_at(int64_t column, bool adds) const;
  int lane_map_index(int64_t column) const;
  void choose_box(int max_strips);
  void list_offsets();
  int add_table(bool is_inside);
  void list_repeats();
  int64_t origin() const;

  template <class T>
  T* address(const Segment& segment, int line) const {
    return static_cast<T*>(data_) + (segment.start + tables_[segment.table + line]);
  }

  // Whether a plain load brings each line of the strip, and stays in the volume.
  bool can_load_directly(const Segment& segment, const StripOffset& at) const {
    const int64_t furthest =
        segment.start + tables_[segment.table + packing_.lines - 1] + at.offset;
    return furthest <= last_loadable_ && !at.map->is_gathered;
  }

  bool can_load_directly(const Segment& segment) const {
    const StripOffset& last = strips_[segment.first_offset + segment.strips - 1];
    return !has_gathered_strips_ && can_load_directly(segment, last);
  }

  // Calls body(lane, voxel) for the values that a load of the line should bring.
  template <class T, class Body>
  void for_each_voxel(const Segment& segment, const StripOffset& at, int line, Body body) const {
    T* const first = address<T>(segment, line) + at.offset;
    const LaneMap<R>& map = *at.map;
    const int64_t tap = map.is_gathered ? line % packing_.cuts * packing_.width : 0;
    const int64_t origin = inner_.voxel(map.first_window, 0) + tap * inner_.dilation;
    for (int lane = 0; lane < map.span; ++lane) {
      const int64_t window = map.first_window + packing_.block_of_lane[lane];
      const int64_t voxel =
          map.is_gathered ? inner_.voxel(window, tap + packing_.tap_of_lane[lane]) - origin : lane;
      body(lane, first[voxel * inner_.stride]);
    }
  }

  template <class T>
  HPKERN_INLINE Vec<R> fetch(const Segment& segment, const StripOffset& at, int line) const {
    if (can_load_directly(segment, at)) {
      return simd::load<kLanes<R>>(address<T>(segment, line) + at.offset);
    }
    T lanes[kLanes<R>] = {};
    for_each_voxel<T>(segment, at, line, [&](int lane, T voxel) { lanes[lane] = voxel; });
    return simd::load<kLanes<R>>(lanes);
  }

  template <class T>
  HPKERN_INLINE Vec<R> fetch_with_remainder(const Segment& segment, const StripOffset& at,
                                            int line) const {
    Vec<R> sum = {};
    for (const int64_t repeat : repeats_[segment.edges & last_taps_[line]]) {
      const auto further = [&](int voxels) HPKERN_INLINE_LAMBDA {
        return fetch<T>(segment, {at.offset + repeat + voxels * inner_.stride, at.map, 0}, line);
      };
      prefetch(address<T>(segment, line), at.offset + repeat + to_next_tile_);
      sum += further(0);
      if (last_taps_[line] >> kColumns) sum += at.map->remainder_from(further);
    }
    return sum;
  }

  // A segment that cannot be loaded directly, or has `edges`, is read from a copy, or added up in
  // one and put back, so that the passes' loops need no slow branch. The copy has a vector for each
  // line of each strip.
  template <class T>
  T* copy_of(int line, int strip = 0) {
    return reinterpret_cast<T*>(copy_.data()) + (line * copy_strips_.size() + strip) * kLanes<R>;
  }

  template <class T, Access How>
  [[gnu::noinline]] void begin_copy(const Segment& segment, int first_line, int lines) {
    const StripOffset* const offsets = &strips_[segment.first_offset];
    copy_strips_.assign(offsets, offsets + segment.strips);
    for (int strip = 0; strip < segment.strips; ++strip) {
      copy_strips_[strip].offset = strip * kLanes<R>;
    }
    if (How == Access::kAdd) return copy_.assign(lines * segment.strips, Vec<R>{});
    copy_.resize(std::max<size_t>(copy_.size(), lines * segment.strips));
    for (int strip = 0; strip < segment.strips; ++strip) {
      for (int i = 0; i < lines; ++i) {
        const StripOffset at = offsets[strip];
        simd::store(copy_of<T>(i, strip),
                    last_taps_.empty() ? fetch<T>(segment, at, first_line + i)
                                       : fetch_with_remainder<T>(segment, at, first_line + i));
      }
    }
  }

  [[gnu::noinline]] void add_copy(const Segment& segment, int first_line, int lines) {
    for (int strip = 0; strip < segment.strips; ++strip) {
      for (int i = 0; i < lines; ++i) {
        const R* const terms = copy_of<R>(i, strip);
        for_each_voxel<R>(segment, strips_[segment.first_offset + strip], first_line + i,
                          [=](int lane, R& voxel) { voxel += terms[lane]; });
      }
    }
  }

  // Calls body(strip, line), where line(i) is the address of line i.
  template <class T, int Lines, Access How, class Body>
  HPKERN_INLINE void walk(int first_line, Body body) {
    // Adding takes the even strips first: a load would wait long for a store that it overlaps.
    constexpr int kRounds = How == Access::kAdd ? 2 : 1;
    for (const Segment& segment : segments_) {
      const StripOffset* offsets = &strips_[segment.first_offset];
      const bool is_copied =
          How != Access::kWrite && (segment.edges || !can_load_directly(segment));
      if (is_copied) [[unlikely]] {
        begin_copy<T, How>(segment, first_line, Lines), offsets = copy_strips_.data();
      }
      T* lines[Lines];
      for (int i = 0; i < Lines; ++i) {
        lines[i] = is_copied ? copy_of<T>(i) : address<T>(segment, first_line + i);
      }
      // Locals, because a store to the volume could otherwise alias them.
      const R* const weights = averages_ ? &weights_[segment.table + first_line] : nullptr;
      const int strips = segment.strips, first_strip = segment.first_strip,
                first_block = segment.first_block;
      const int64_t ahead = to_next_tile_;
      for (int round = 0; round < kRounds; ++round) {
        for (int index = round; index < strips; index += kRounds) {
          const StripOffset at = offsets[index];
          // The processor's own prefetcher loses track of a block's interleaved rows.
          for (int i = 0; i < Lines; ++i) prefetch(lines[i], at.offset + ahead);
          body(Strip<R>{first_strip + index, first_block + at.first_block, *at.map, weights,
                        is_copied},
               [&](int i) HPKERN_INLINE_LAMBDA { return lines[i] + at.offset; });
        }
      }
      if (How == Access::kAdd && is_copied) [[unlikely]]
        add_copy(segment, first_line, Lines);
    }
  }

  static constexpr int kColumns = 3;  // the index of the axis that counts columns

  const Packing<R>& packing_;
  const bool averages_;
  void* data_;
  int64_t sample_stride_;
  // The last offset at which loads bring a strip and its remainder, and stay in the volume.
  int64_t last_loadable_;
  Axis outer_[kColumns], inner_;
  int64_t first_interior_, end_interior_;  // the columns that share a lane map
  std::vector<LaneMap<R>> lane_maps_;
  bool has_gathered_strips_ = false;

  // Only if the remainder is added. Each line has a bit for each axis along which it ends a block.
  // For each set of outer axes, `repeats_` has the offsets from such a line at their ends to itself
  // and to the lines that are added to it.
  std::vector<int> last_taps_;
  std::vector<int64_t> repeats_[1 << kColumns];

  // A tile is up to `units_` steps along the axis `level_`, and takes the axes inside that whole.
  // One such step, a unit, has `unit_strips_` strips and `unit_blocks_` blocks.
  int64_t counts_[kColumns + 1];
  int level_ = kColumns, units_, unit_strips_ = 1, unit_blocks_;
  std::vector<StripOffset> strips_;  // of a whole tile

  int64_t index_[kColumns + 1] = {};  // of the next tile
  int64_t tiles_left_ = 0, to_next_tile_ = 0;
  std::vector<Segment> segments_;
  std::vector<int64_t> tables_;
  std::vector<R> weights_;  // beside each offset
  std::vector<Vec<R>> copy_;
  std::vector<StripOffset> copy_strips_;
};

}  // namespace hpkern::bpca
