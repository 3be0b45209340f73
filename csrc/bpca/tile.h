// Walking the windows of a volume where they lie, whatever its strides. The windows along the
// innermost axis are a row. A row is cut into slots, whose lines are one vector each (packing.h),
// and a tile is a box of consecutive slots, which a pass works on in the L1 cache.
#pragma once

#include <cstring>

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
  int64_t first_window;
  bool is_ragged;    // whether its lines are single taps, which reach unequally far outside
  bool is_in_order;  // whether `gather` leaves the lanes as they are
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
  Tile(const Windows& x, const Packing<R>& packing, int max_slots);

  void start(Run run);
  bool next();  // moves to the run's next tile, if there is one

  // Calls body(slot, values) with `Lines` lines of each slot. Lanes that hold no block hold junk.
  template <class T, int Lines, class Body>
  HPKERN_INLINE void read(int first_line, Body body) {
    walk<T, Lines, Access::kRead>(first_line, [&](Slot<R> slot, auto line) HPKERN_INLINE_LAMBDA {
      Vec<R> values[Lines];
      for (int i = 0; i < Lines; ++i) values[i] = simd::load<kLanes<R>>(line(i));
      if (!slot.cut.is_in_order) [[unlikely]] {
        for (int i = 0; i < Lines; ++i) values[i] = simd::permute(values[i], slot.cut.gather);
      }
      slot.weigh(values);
      body(slot, values);
    });
  }

  // Has body(slot, values) fill the lines, for blocks that tile a dense volume.
  template <class T, int Lines, class Body>
  HPKERN_INLINE void write(int first_line, Body body) {
    walk<T, Lines, Access::kWrite>(first_line, [&](Slot<R> slot, auto line) HPKERN_INLINE_LAMBDA {
      Vec<R> values[Lines];
      body(slot, values);
      simd::storing_first<T>(slot.cut.span, [&](auto store) HPKERN_INLINE_LAMBDA {
        simd::unrolled<Lines>([&]<int I>() HPKERN_INLINE_LAMBDA { store(line(I), values[I]); });
      });
    });
  }

  // The same for any windows, by adding to the volume.
  template <int Lines, class Body>
  HPKERN_INLINE void add(int first_line, Body body) {
    walk<R, Lines, Access::kAdd>(first_line, [&](Slot<R> slot, auto line) HPKERN_INLINE_LAMBDA {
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
      simd::storing_first<R>(slot.cut.span, [&](auto store) HPKERN_INLINE_LAMBDA {
        simd::unrolled<Lines>([&]<int I>() HPKERN_INLINE_LAMBDA {
          store(line(I), values[I] + simd::load<kLanes<R>>(line(I)));
        });
      });
    });
  }

  // One line of a slot that is about 0, 1 or 2 `halves` of the way through the tile.
  template <class T>
  Vec<R> peek(int line, int halves) const {
    const Sheet& sheet = halves ? sheets_.back() : sheets_.front();
    const Place& place = places_[sheet.first_place + (sheet.slots - 1) * halves / 2];
    T voxels[kLanes<R>] = {};
    fetch(sheet, place, line, voxels);
    return simd::permute(simd::load<kLanes<R>>(voxels), place.cut->gather);
  }

  int64_t tiles_per_sample;
  int64_t sample = 0, first_block = 0;
  int slots = 0, blocks = 0;

 private:
  enum class Access { kRead, kWrite, kAdd };

  // Its windows from `first_inside` to `end_inside` lie inside the volume, and are averaged alike.
  struct Axis : Windows::Axis {
    int64_t count, first_inside, end_inside;

    Axis() = default;
    Axis(const Windows::Axis& axis, int64_t count, bool averages);
    bool holds(int64_t window) const { return first_inside <= window && window < end_inside; }
    int64_t origin(int64_t window) const { return (window * step - padding) * stride; }
    // Where a window's tap lies, or the nearest voxel if that is outside.
    int64_t voxel(int64_t window, int64_t tap) const {
      return std::clamp<int64_t>(window * step - padding + tap * dilation, 0, size - 1);
    }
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
  void choose_box(int max_slots);
  void list_places();
  int add_table(bool is_inside);
  int64_t origin() const;

  template <class T>
  T* address(const Sheet& sheet, int line) const {
    return static_cast<T*>(data_) + (sheet.start + tables_[sheet.table + line]);
  }

  // Whether a plain load brings each line of the slot, and stays in the volume.
  bool is_roomy(const Sheet& sheet, const Place& place) const {
    const int64_t furthest = sheet.start + tables_[sheet.table + packing_.lines - 1] + place.offset;
    return furthest <= last_roomy_ && !place.cut->is_ragged;
  }

  // Calls body(lane, voxel) for the values that a load of the line should bring.
  template <class T, class Body>
  void for_each_voxel(const Sheet& sheet, const Place& place, int line, Body body) const {
    T* const first = address<T>(sheet, line) + place.offset;
    const Cut<R>& cut = *place.cut;
    const int64_t tap = cut.is_ragged ? line % inner_.kernel : 0;
    const int64_t origin = inner_.voxel(cut.first_window, 0) + tap * inner_.dilation;
    for (int lane = 0; lane < cut.span; ++lane) {
      const int64_t voxel =
          cut.is_ragged ? inner_.voxel(cut.first_window + lane, tap) - origin : lane;
      body(lane, first[voxel * inner_.stride]);
    }
  }

  template <class T>
  void fetch(const Sheet& sheet, const Place& place, int line, T* lanes) const {
    if (is_roomy(sheet, place)) {
      std::memcpy(lanes, address<T>(sheet, line) + place.offset, kLanes<R> * sizeof(T));
    } else {
      for_each_voxel<T>(sheet, place, line, [=](int lane, T voxel) { lanes[lane] = voxel; });
    }
  }

  // A sheet that is not all roomy is read from a copy, or added up apart and then put back, so that
  // the passes' loops need no slow branch. The copy has a vector for each line of each slot.
  template <class T>
  T* copy_of(int line, int slot = 0) {
    return reinterpret_cast<T*>(copy_.data()) + (line * copy_places_.size() + slot) * kLanes<R>;
  }

  template <class T, Access How>
  [[gnu::noinline]] void begin_copy(const Sheet& sheet, int first_line, int lines) {
    const Place* const places = &places_[sheet.first_place];
    copy_places_.assign(places, places + sheet.slots);
    copy_.assign(lines * sheet.slots, Vec<R>{});
    for (int slot = 0; slot < sheet.slots; ++slot) {
      copy_places_[slot].offset = slot * kLanes<R>;
      for (int i = 0; How == Access::kRead && i < lines; ++i) {
        fetch(sheet, places[slot], first_line + i, copy_of<T>(i, slot));
      }
    }
  }

  [[gnu::noinline]] void add_copy(const Sheet& sheet, int first_line, int lines) {
    for (int slot = 0; slot < sheet.slots; ++slot) {
      for (int i = 0; i < lines; ++i) {
        const R* const terms = copy_of<R>(i, slot);
        for_each_voxel<R>(sheet, places_[sheet.first_place + slot], first_line + i,
                          [=](int lane, R& voxel) { voxel += terms[lane]; });
      }
    }
  }

  // Calls body(slot, line), where line(i) is the address of line i.
  template <class T, int Lines, Access How, class Body>
  HPKERN_INLINE void walk(int first_line, Body body) {
    // Adding takes the even slots first: a load would wait long for a store that it overlaps.
    constexpr int kRounds = How == Access::kAdd ? 2 : 1;
    for (const Sheet& sheet : sheets_) {
      const Place* places = &places_[sheet.first_place];
      const bool is_copied =
          How != Access::kWrite && (has_ragged_cuts_ || !is_roomy(sheet, places[sheet.slots - 1]));
      if (is_copied) [[unlikely]] {
        begin_copy<T, How>(sheet, first_line, Lines), places = copy_places_.data();
      }
      T* lines[Lines];
      for (int i = 0; i < Lines; ++i) {
        lines[i] = is_copied ? copy_of<T>(i) : address<T>(sheet, first_line + i);
      }
      // Locals, because a store to the volume could otherwise alias them.
      const R* const shares = averages_ ? &shares_[sheet.table + first_line] : nullptr;
      const int slots = sheet.slots, first_slot = sheet.first_slot, first_block = sheet.first_block;
      const int64_t ahead = to_next_tile_;
      for (int round = 0; round < kRounds; ++round) {
        for (int index = round; index < slots; index += kRounds) {
          const Place place = places[index];
          // The processor's own prefetcher loses track of a block's interleaved rows.
          for (int i = 0; i < Lines; ++i) prefetch(lines[i], place.offset + ahead);
          body(Slot<R>{first_slot + index, first_block + place.first_block, *place.cut, shares},
               [&](int i) HPKERN_INLINE_LAMBDA { return lines[i] + place.offset; });
        }
      }
      if (How == Access::kAdd && is_copied) [[unlikely]]
        add_copy(sheet, first_line, Lines);
    }
  }

  static constexpr int kColumns = 3;  // the axis after the outer ones

  const Packing<R>& packing_;
  const bool averages_;
  void* data_;
  int64_t sample_stride_;
  int64_t last_roomy_;  // the last offset at which one load brings a slot and stays in the volume
  Axis outer_[kColumns], inner_;
  int64_t first_alike_, end_alike_;  // the columns (a row's slots) that share a cut
  std::vector<Cut<R>> cuts_;
  bool has_ragged_cuts_ = false;

  // A tile is up to `units_` steps along the axis `level_`, and the whole of the axes within.
  int64_t counts_[kColumns + 1];
  int level_ = kColumns, units_, unit_slots_ = 1, unit_blocks_;
  std::vector<Place> places_;  // of a whole tile

  int64_t index_[kColumns + 1] = {};  // of the next tile
  int64_t tiles_left_ = 0, to_next_tile_ = 0;
  std::vector<Sheet> sheets_;
  std::vector<int64_t> tables_;
  std::vector<R> shares_;  // beside each offset
  std::vector<Vec<R>> copy_;
  std::vector<Place> copy_places_;
};

}  // namespace hpkern::bpca
