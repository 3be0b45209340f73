// Walking the windows of a volume where they lie, whatever its strides. The windows along the
// innermost axis are a row. A row is cut into slots, whose lines are one vector each (packing.h),
// and a tile is a box of consecutive slots, which a pass works on in the L1 cache.
#pragma once

#include "bpca/packing.h"

namespace hpkern::bpca {

// The element may lie outside the tensor.
template <class T>
HPKERN_INLINE void prefetch(const T* values, int64_t index) {
  __builtin_prefetch(
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(values) + index * sizeof(T)));
}

// Consecutive tiles of one sample.
struct Run {
  int64_t sample, begin, end;
};

// How a slot lies in its row. Only those at a row's ends differ from the others.
template <class R>
struct Cut {
  Indices<R> filled;                // a mask of the lanes that hold a block
  Indices<R> gather;                // the voxel that each lane stands for
  Vec<R> shares;                    // of each lane along the row, if the windows are averaged
  std::vector<Indices<R>> scatter;  // the lanes that each voxel is the sum of, or -1
  int blocks, lanes, span;          // the span is in voxels
  bool is_in_order;                 // whether `gather` leaves the lanes as they are
};

template <class R>
struct Slot {
  int index, first_block;  // within the tile
  const Cut<R>& cut;
  const R* shares;  // of each line, or null

  template <int Lines>
  HPKERN_INLINE void weigh(Vec<R> (&values)[Lines]) const {
    if (shares) [[unlikely]] {
      for (int i = 0; i < Lines; ++i) values[i] *= cut.shares * shares[i];
    }
  }

  HPKERN_INLINE Vec<R> masked(Vec<R> values) const {
    return simd::bit_cast<R>(reinterpret_cast<Indices<R>>(values) & cut.filled);
  }
};

template <class R>
class Tile {
 public:
  Tile(const Windows& x, const Packing<R>& packing, int most_slots);

  void start(Run run);
  bool next();  // moves to the run's next tile, if there is one

  // Calls body(slot, values) with `Lines` lines of each slot. Lanes that hold no block hold junk.
  template <class T, int Lines, class Body>
  HPKERN_INLINE void read(int first_line, Body body) const {
    walk<T, Lines>(first_line, [&](Slot<R> slot, auto line, bool is_roomy) HPKERN_INLINE_LAMBDA {
      Vec<R> values[Lines];
      if (is_roomy) [[likely]] {
        for (int i = 0; i < Lines; ++i) values[i] = simd::load<kLanes<R>>(line(i));
      } else {
        for (int i = 0; i < Lines; ++i) values[i] = load_slowly(line(i), slot.cut.span);
      }
      if (!slot.cut.is_in_order) [[unlikely]] {
        for (int i = 0; i < Lines; ++i) values[i] = simd::permute(values[i], slot.cut.gather);
      }
      slot.weigh(values);
      body(slot, values);
    });
  }

  // Has body(slot, values) fill the lines, for blocks that tile a dense volume.
  template <class T, int Lines, class Body>
  HPKERN_INLINE void write(int first_line, Body body) const {
    walk<T, Lines>(first_line, [&](Slot<R> slot, auto line, bool) HPKERN_INLINE_LAMBDA {
      Vec<R> values[Lines];
      body(slot, values);
      simd::storing_first<T>(slot.cut.span, [&](auto store) HPKERN_INLINE_LAMBDA {
        simd::unrolled<Lines>([&]<int I>() HPKERN_INLINE_LAMBDA { store(line(I), values[I]); });
      });
    });
  }

  // The same for any windows, by adding to the volume.
  template <int Lines, class Body>
  HPKERN_INLINE void add(int first_line, Body body) const {
    // A load would wait long for the store of a neighbour that it overlaps.
    walk<R, Lines, 2>(first_line, [&](Slot<R> slot, auto line, bool is_roomy) HPKERN_INLINE_LAMBDA {
      Vec<R> values[Lines];
      body(slot, values);
      slot.weigh(values);
      if (!slot.cut.is_in_order) {
        Vec<R> sums[Lines] = {};
        for (const Indices<R> lanes : slot.cut.scatter) {
          for (int i = 0; i < Lines; ++i) {
            sums[i] += lanes < 0 ? 0 : simd::permute(values[i], lanes & (kLanes<R> - 1));
          }
        }
        for (int i = 0; i < Lines; ++i) values[i] = sums[i];
      }
      const int span = slot.cut.span;
      simd::storing_first<R>(span, [&](auto store) HPKERN_INLINE_LAMBDA {
        simd::unrolled<Lines>([&]<int I>() HPKERN_INLINE_LAMBDA {
          store(line(I), values[I] + (is_roomy ? simd::load<kLanes<R>>(line(I))
                                               : load_slowly(line(I), span)));
        });
      });
    });
  }

  // One line of a slot that is about 0, 1 or 2 `halves` of the way through the tile.
  template <class T>
  Vec<R> peek(int line, int halves) const {
    const Sheet& sheet = halves ? sheets_.back() : sheets_.front();
    const Place& place = places_[sheet.first_place + (sheet.slots - 1) * halves / 2];
    const int64_t at = sheet.start + tables_[sheet.table + line] + place.offset;
    const T* const source = static_cast<T*>(data_) + at;
    const Vec<R> voxels =
        at <= last_roomy_ ? simd::load<kLanes<R>>(source) : load_slowly(source, place.cut->span);
    return simd::permute(voxels, place.cut->gather);
  }

  int64_t tiles_per_sample;
  int64_t sample = 0, first_block = 0;
  int slots = 0, blocks = 0;

 private:
  // Its windows from `first_inside` to `end_inside` lie inside the volume, and are averaged alike.
  struct Axis : Windows::Axis {
    int64_t count, first_inside, end_inside;

    Axis(const Windows::Axis& axis = {1, 1, 1, 1, 0, 1}, int64_t count = 1, bool averages = false);
    bool holds(int64_t window) const { return first_inside <= window && window < end_inside; }
    int64_t origin(int64_t window) const { return (window * step - padding) * stride; }
    int64_t voxel(int64_t window, int64_t tap) const;
    R share(int64_t window, int64_t tap) const;
  };

  // Where a slot lies within its sheet.
  struct Place {
    int64_t offset;
    const Cut<R>* cut;
    int first_block;
  };

  // The slots of a tile whose lines lie alike: at the offsets in `tables_` from `table` on. The
  // slots themselves are at consecutive `places_`, counted from the element `start`.
  struct Sheet {
    int64_t start;
    int slots, first_place, table, first_slot, first_block;
  };

  Cut<R> cut_at(int64_t column, bool adds) const;
  int kind_of(int64_t column) const;
  void choose_box(int most_slots);
  void list_places();
  int add_table(bool is_inside);
  int64_t origin() const;

  template <class T>
  HPKERN_INLINE Vec<R> load_slowly(const T* source, int voxels) const {
    T lanes[kLanes<R>] = {};
#pragma GCC unroll 1
    for (int lane = 0; lane < voxels; ++lane) lanes[lane] = source[lane * inner_.stride];
    return simd::load<kLanes<R>>(lanes);
  }

  // Calls body(slot, line, is_roomy), where line(i) is the address of line i, and `is_roomy` says
  // that a whole vector may be loaded from each. Two `Rounds` take the even slots, then the odd.
  template <class T, int Lines, int Rounds = 1, class Body>
  HPKERN_INLINE void walk(int first_line, Body body) const {
    const int64_t ahead = to_next_tile_;
    for (const Sheet sheet : sheets_) {
      const Place* const places = &places_[sheet.first_place];
      const int64_t* const table = &tables_[sheet.table];
      const R* const shares = averages_ ? &shares_[sheet.table + first_line] : nullptr;
      T* lines[Lines];
      for (int i = 0; i < Lines; ++i) {
        lines[i] = static_cast<T*>(data_) + (sheet.start + table[first_line + i]);
      }
      const int64_t last_roomy = last_roomy_ - sheet.start - table[packing_.lines - 1];
      for (int round = 0; round < Rounds; ++round) {
        for (int index = round; index < sheet.slots; index += Rounds) {
          const Place place = places[index];
          // The processor's own prefetcher loses track of a block's interleaved rows.
          for (int i = 0; i < Lines; ++i) prefetch(lines[i], place.offset + ahead);
          body(
              Slot<R>{sheet.first_slot + index, sheet.first_block + place.first_block, *place.cut,
                      shares},
              [&](int i) HPKERN_INLINE_LAMBDA { return lines[i] + place.offset; },
              place.offset <= last_roomy);
        }
      }
    }
  }

  static constexpr int kColumns = 4;  // the axis after the outer ones

  const Packing<R>& packing_;
  const bool averages_;
  void* data_;
  int64_t sample_stride_;
  int64_t last_roomy_;  // the last offset at which one load brings a slot and stays in the volume
  Axis outer_[kColumns], inner_;
  int64_t first_alike_, end_alike_;  // the columns (a row's slots) that share a cut
  std::vector<Cut<R>> cuts_;

  // A tile is up to `units_` steps along the axis `level_`, and the whole of the axes within.
  int64_t counts_[kColumns + 1];
  int level_ = kColumns, units_, unit_slots_ = 1, unit_blocks_;
  std::vector<Place> places_;  // of a whole tile

  int64_t index_[kColumns + 1] = {};  // of the next tile
  int64_t tiles_left_ = 0, to_next_tile_ = 0;
  std::vector<Sheet> sheets_;
  std::vector<int64_t> tables_;
  std::vector<R> shares_;  // beside each offset
};

}  // namespace hpkern::bpca
