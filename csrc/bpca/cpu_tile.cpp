#include "bpca/tile.h"

namespace hpkern::bpca {

template <class R>
Tile<R>::Axis::Axis(const Windows::Axis& axis, int64_t count, bool averages)
    : Windows::Axis(axis), count(count) {
  const int64_t origins = size + padding - (kernel - 1) * dilation;
  const int64_t neighbours = averages ? (kernel - 1) / step : 0;  // that overlap, on one side
  first_inside = std::max(ceil_div(padding, step), neighbours);
  end_inside = std::min(ceil_div(std::max<int64_t>(origins, 0), step), count - neighbours);
}

// One over the number of windows on a tap's voxel, or 0 outside. They have no dilation.
template <class R>
R Tile<R>::Axis::share(int64_t window, int64_t tap) const {
  if (voxel(window, tap) != window * step - padding + tap) return 0;
  const int64_t before = std::min((kernel - 1 - tap) / step, window);
  return R{1} / (1 + before + std::min(tap / step, count - 1 - window));
}

template <class R>
Tile<R>::Tile(const Windows& x, const Packing<R>& packing, int max_slots)
    : packing_(packing), averages_(x.averages), data_(x.data), sample_stride_(x.stride[0]) {
  last_roomy_ = (x.size[0] - 1) * sample_stride_ + 1 - kLanes<R>;
  for (int index = 0; index < 4; ++index) {
    const Axis axis(x.axes[index], x.size[1 + index], averages_);
    last_roomy_ += (axis.size - 1) * axis.stride;
    (index < kColumns ? outer_[index] : inner_) = axis;
  }
  if (inner_.stride != 1) last_roomy_ = -1;
  for (int axis = 0; axis < kColumns; ++axis) counts_[axis] = outer_[axis].count;
  const int64_t columns = counts_[kColumns] = ceil_div(inner_.count, packing.blocks);

  first_alike_ = std::min(ceil_div(inner_.first_inside, packing.blocks), columns - 1);
  end_alike_ = std::max<int64_t>(inner_.end_inside / packing.blocks, first_alike_ + 1);
  for (int64_t column = 0; column < columns;
       column = column == first_alike_ ? end_alike_ : column + 1) {
    cuts_.push_back(cut_at(column, !x.tiles));
    has_ragged_cuts_ |= cuts_.back().is_ragged;
  }
  choose_box(max_slots);
  list_places();
  add_table(true);
}

// Takes in whole axes while they fit and their windows are inside, then shares out the next.
template <class R>
void Tile<R>::choose_box(int max_slots) {
  unit_blocks_ = packing_.blocks;
  while (level_ > 0 && unit_slots_ * counts_[level_] <= max_slots) {
    const bool is_row = level_ == kColumns;
    if (!is_row && !(outer_[level_].holds(0) && outer_[level_].holds(counts_[level_] - 1))) break;
    unit_blocks_ = is_row ? inner_.count : unit_blocks_ * counts_[level_];
    unit_slots_ *= counts_[level_--];
  }
  units_ = ceil_div(counts_[level_], ceil_div(counts_[level_], max_slots / unit_slots_));
  tiles_per_sample = ceil_div(counts_[level_], units_);
  for (int axis = 0; axis < level_; ++axis) tiles_per_sample *= counts_[axis];
}

// For a tile that is part of a row, it lists alike columns and then one column of each kind.
template <class R>
void Tile<R>::list_places() {
  places_.reserve(units_ * unit_slots_ + cuts_.size());
  const int blocks = packing_.blocks;
  if (level_ == kColumns) {
    for (int i = 0; i < units_; ++i) {
      places_.push_back(
          {i * blocks * inner_.step * inner_.stride, &cuts_[first_alike_], i * blocks});
    }
    for (const Cut<R>& cut : cuts_) places_.push_back({0, &cut, 0});
    return;
  }
  for (int i = 0; i < counts_[kColumns]; ++i) {
    places_.push_back(
        {inner_.voxel(i * blocks, 0) * inner_.stride, &cuts_[kind_of(i)], i * blocks});
  }
  for (int axis = kColumns - 1; axis >= level_; --axis) {
    const size_t within = places_.size();
    const int blocks_within = within / counts_[kColumns] * inner_.count;
    places_.resize(within * (axis == level_ ? units_ : counts_[axis]));
    for (size_t i = within; i < places_.size(); ++i) {
      places_[i] = places_[i - within];
      places_[i].offset += outer_[axis].step * outer_[axis].stride;
      places_[i].first_block += blocks_within;
    }
  }
}

// Which of the cuts a column has.
template <class R>
int Tile<R>::kind_of(int64_t column) const {
  return column + first_alike_ - std::clamp(column, first_alike_, end_alike_ - 1);
}

template <class R>
Cut<R> Tile<R>::cut_at(int64_t column, bool adds) const {
  const int64_t first = column * packing_.blocks, begin = inner_.voxel(first, 0);
  Cut<R> cut{};
  cut.blocks = std::min<int64_t>(packing_.blocks, inner_.count - first);
  cut.lanes = cut.blocks * packing_.width;
  cut.span = inner_.voxel(first + cut.blocks - 1, packing_.width - 1) - begin + 1;
  cut.is_in_order = true;
  cut.filled = packing_.block_of_lane < cut.blocks;
  cut.first_window = first;
  cut.is_ragged = packing_.splits && !(inner_.holds(first) && inner_.holds(first + cut.blocks - 1));
  if (cut.is_ragged) {  // it is gathered one value at a time
    cut.span = cut.blocks, cut.gather = packing_.block_of_lane;
    return cut;
  }
  size_t terms[kLanes<R>] = {};
  for (int lane = 0; lane < cut.lanes; ++lane) {
    const int64_t window = first + packing_.block_of_lane[lane], tap = packing_.tap_of_lane[lane];
    const int voxel = inner_.voxel(window, tap) - begin;
    if (averages_) cut.shares[lane] = inner_.share(window, tap);
    cut.gather[lane] = voxel;
    cut.is_in_order &= voxel == lane;
    if (!adds) continue;
    if (terms[voxel] == cut.scatter.size()) cut.scatter.push_back(Indices<R>{} - 1);
    cut.scatter[terms[voxel]++][voxel] = lane;
  }
  return cut;
}

// Lists the lines' offsets from a window's origin, and their shares: of the next tile's window, or
// of any inside.
template <class R>
int Tile<R>::add_table(bool is_inside) {
  const int table = tables_.size();
  tables_.resize(table + packing_.lines);
  int64_t* const offsets = tables_.data() + table;
  const int along_row = packing_.splits ? inner_.kernel : 1;
  for (int tap = 0; tap < along_row; ++tap) offsets[tap] = tap * inner_.dilation * inner_.stride;
  if (averages_) shares_.resize(tables_.size()), shares_[table] = 1;
  for (int index = kColumns - 1, filled = along_row; index >= 0; filled *= outer_[index--].kernel) {
    const Axis& axis = outer_[index];
    const int64_t window = is_inside ? axis.first_inside : index_[index];
    for (int tap = axis.kernel - 1; tap >= 0; --tap) {
      const int64_t offset = axis.voxel(window, tap) * axis.stride - axis.origin(window);
      for (int i = 0; i < filled; ++i) offsets[tap * filled + i] = offsets[i] + offset;
      if (!averages_) continue;
      const R share = axis.share(window, tap);
      for (int i = table; i < table + filled; ++i) shares_[tap * filled + i] = shares_[i] * share;
    }
  }
  return table;
}

template <class R>
int64_t Tile<R>::origin() const {
  int64_t offset = sample * sample_stride_;
  for (int axis = 0; axis < kColumns; ++axis) offset += outer_[axis].origin(index_[axis]);
  return offset + inner_.voxel(index_[kColumns] * packing_.blocks, 0) * inner_.stride;
}

template <class R>
void Tile<R>::start(Run run) {
  const int64_t parts = ceil_div(counts_[level_], units_);
  int64_t rest = run.begin / parts;
  std::fill_n(index_, kColumns + 1, 0);
  index_[level_] = run.begin % parts * units_;
  sample = run.sample, tiles_left_ = run.end - run.begin, blocks = 0;
  first_block = rest * (level_ == kColumns ? inner_.count : counts_[level_] * unit_blocks_) +
                index_[level_] * unit_blocks_;
  for (int axis = level_ - 1; rest; rest /= counts_[axis--]) index_[axis] = rest % counts_[axis];
}

template <class R>
bool Tile<R>::next() {
  if (tiles_left_-- <= 0) return false;
  int64_t& unit = index_[level_];
  const int64_t first = unit, end = std::min(first + units_, counts_[level_]), start = origin();
  first_block += blocks;
  slots = (end - first) * unit_slots_, blocks = (end - first) * unit_blocks_;
  const bool in_row = level_ == kColumns;
  if (in_row) blocks = std::min<int64_t>(blocks, inner_.count - first * unit_blocks_);

  // Windows that reach outside have lines or a cut of their own, and so a sheet.
  const int64_t first_alike = in_row ? first_alike_ : outer_[level_].first_inside;
  const int64_t end_alike = in_row ? end_alike_ : outer_[level_].end_inside;
  sheets_.clear(), tables_.resize(packing_.lines);
  while (unit < end) {
    bool is_inside = true;
    for (int axis = 0; axis < kColumns; ++axis) is_inside &= outer_[axis].holds(index_[axis]);
    const bool is_alike = first_alike <= unit && unit < end_alike;
    const int units = is_alike ? std::min(end, end_alike) - unit : 1, done = unit - first;
    sheets_.push_back({origin(), units * unit_slots_,
                       in_row && !is_alike ? units_ + kind_of(unit) : 0,
                       is_inside ? 0 : add_table(false), done * unit_slots_, done * unit_blocks_});
    unit += units;
  }

  for (int axis = level_; axis > 0 && index_[axis] == counts_[axis]; --axis) {
    index_[axis] = 0, ++index_[axis - 1];
  }
  to_next_tile_ = origin() - start;
  return true;
}

template class Tile<float>;
template class Tile<double>;

}  // namespace hpkern::bpca
