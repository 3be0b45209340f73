#include "bpca/tile.h"

namespace hpkern::bpca {

template <class R>
Tile<R>::Axis::Axis(const Windows::Axis& axis, int64_t count, const Windows& x)
    : Windows::Axis(axis), count(count), remainder(x.adds_remainder ? size - count * step : 0) {
  const int64_t origins = size + padding - (kernel - 1) * dilation;
  const int64_t neighbours = x.averages ? (kernel - 1) / step : 0;  // that overlap, on one side
  first_inside = std::max(ceil_div(padding, step), neighbours);
  end_inside = std::min(ceil_div(std::max<int64_t>(origins, 0), step), count - neighbours);
  if (remainder) --end_inside;
}

// One over the number of windows on a tap's voxel, or 0 outside. They have no dilation.
template <class R>
R Tile<R>::Axis::weight(int64_t window, int64_t tap) const {
  if (voxel(window, tap) != window * step - padding + tap) return 0;
  const int64_t before = std::min((kernel - 1 - tap) / step, window);
  return R{1} / (1 + before + std::min(tap / step, count - 1 - window));
}

template <class R>
Tile<R>::Tile(const Windows& x, const Packing<R>& packing, int max_strips)
    : packing_(packing), averages_(x.averages), data_(x.data), sample_stride_(x.stride[0]) {
  last_loadable_ = (x.size[0] - 1) * sample_stride_ + 1 - kLanes<R>;
  for (int index = 0; index < 4; ++index) {
    const Axis axis(x.axes[index], x.size[1 + index], x);
    last_loadable_ += (axis.size - 1) * axis.stride;
    (index < kColumns ? outer_[index] : inner_) = axis;
  }
  last_loadable_ = inner_.stride == 1 ? last_loadable_ - inner_.remainder : -1;
  for (int axis = 0; axis < kColumns; ++axis) counts_[axis] = outer_[axis].count;
  const int64_t columns = counts_[kColumns] = ceil_div(inner_.count, packing.blocks);

  first_interior_ = std::min(ceil_div(inner_.first_inside, packing.blocks), columns - 1);
  end_interior_ = std::max<int64_t>(inner_.end_inside / packing.blocks, first_interior_ + 1);
  for (int64_t column = 0; column < columns;
       column = column == first_interior_ ? end_interior_ : column + 1) {
    lane_maps_.push_back(lane_map_at(column, !x.tiles));
    has_gathered_strips_ |= lane_maps_.back().is_gathered;
  }
  choose_box(max_strips);
  list_offsets();
  add_table(true);
  if (x.adds_remainder) list_repeats();
}

// Takes in whole axes while they fit and their windows are inside, then divides the next evenly.
template <class R>
void Tile<R>::choose_box(int max_strips) {
  unit_blocks_ = packing_.blocks;
  while (level_ > 0 && unit_strips_ * counts_[level_] <= max_strips) {
    const bool is_row = level_ == kColumns;
    if (!is_row && !(outer_[level_].holds(0) && outer_[level_].holds(counts_[level_] - 1))) break;
    unit_blocks_ = is_row ? inner_.count : unit_blocks_ * counts_[level_];
    unit_strips_ *= counts_[level_--];
  }
  units_ = ceil_div(counts_[level_], ceil_div(counts_[level_], max_strips / unit_strips_));
  tiles_per_sample = ceil_div(counts_[level_], units_);
  for (int axis = 0; axis < level_; ++axis) tiles_per_sample *= counts_[axis];
}

// For a tile that is part of a row, it lists interior columns, and then one for each lane map.
template <class R>
void Tile<R>::list_offsets() {
  strips_.reserve(units_ * unit_strips_ + lane_maps_.size());
  const int blocks = packing_.blocks;
  if (level_ == kColumns) {
    for (int i = 0; i < units_; ++i) {
      strips_.push_back(
          {i * blocks * inner_.step * inner_.stride, &lane_maps_[first_interior_], i * blocks});
    }
    for (const LaneMap<R>& map : lane_maps_) strips_.push_back({0, &map, 0});
    return;
  }
  for (int i = 0; i < counts_[kColumns]; ++i) {
    strips_.push_back(
        {inner_.voxel(i * blocks, 0) * inner_.stride, &lane_maps_[lane_map_index(i)], i * blocks});
  }
  for (int axis = kColumns - 1; axis >= level_; --axis) {
    const size_t within = strips_.size();
    const int blocks_within = within / counts_[kColumns] * inner_.count;
    strips_.resize(within * (axis == level_ ? units_ : counts_[axis]));
    for (size_t i = within; i < strips_.size(); ++i) {
      strips_[i] = strips_[i - within];
      strips_[i].offset += outer_[axis].step * outer_[axis].stride;
      strips_[i].first_block += blocks_within;
    }
  }
}

// Which of the lane maps a column has.
template <class R>
int Tile<R>::lane_map_index(int64_t column) const {
  return column + first_interior_ - std::clamp(column, first_interior_, end_interior_ - 1);
}

template <class R>
LaneMap<R> Tile<R>::lane_map_at(int64_t column, bool adds) const {
  const int64_t first = column * packing_.blocks, begin = inner_.voxel(first, 0);
  LaneMap<R> map{};
  map.blocks = std::min<int64_t>(packing_.blocks, inner_.count - first);
  map.lanes = map.blocks * packing_.width;
  map.span = inner_.voxel(first + map.blocks - 1, packing_.width - 1) - begin + 1;
  map.is_in_order = true;
  map.filled = packing_.block_of_lane < map.blocks;
  map.first_window = first;
  map.remainder = first + map.blocks == inner_.count ? inner_.remainder : 0;
  map.last[map.lanes - 1] = -1;
  map.is_gathered =
      packing_.cuts > 1 && !(inner_.holds(first) && inner_.holds(first + map.blocks - 1));
  if (map.is_gathered) {
    map.span = map.lanes;
    map.gather = packing_.block_of_lane * packing_.width + packing_.tap_of_lane;
    return map;
  }
  size_t terms[kLanes<R>] = {};
  for (int lane = 0; lane < map.lanes; ++lane) {
    const int64_t window = first + packing_.block_of_lane[lane], tap = packing_.tap_of_lane[lane];
    const int voxel = inner_.voxel(window, tap) - begin;
    if (averages_) map.weights[lane] = inner_.weight(window, tap);
    map.gather[lane] = voxel;
    map.is_in_order &= voxel == lane;
    if (!adds) continue;
    if (terms[voxel] == map.scatter.size()) map.scatter.push_back(Indices<R>{} - 1);
    map.scatter[terms[voxel]++][voxel] = lane;
  }
  return map;
}

// Lists the lines' offsets from a window's origin, and their weights: of the next tile's window, or
// of any inside.
template <class R>
int Tile<R>::add_table(bool is_inside) {
  const int table = tables_.size();
  tables_.resize(table + packing_.lines);
  int64_t* const offsets = tables_.data() + table;
  const int cuts = packing_.cuts;
  for (int i = 0; i < cuts; ++i) offsets[i] = i * packing_.width * inner_.dilation * inner_.stride;
  if (averages_) weights_.resize(tables_.size()), weights_[table] = 1;
  for (int index = kColumns - 1, filled = cuts; index >= 0; filled *= outer_[index--].kernel) {
    const Axis& axis = outer_[index];
    const int64_t window = is_inside ? axis.first_inside : index_[index];
    for (int tap = axis.kernel - 1; tap >= 0; --tap) {
      const int64_t offset = axis.voxel(window, tap) * axis.stride - axis.origin(window);
      for (int i = 0; i < filled; ++i) offsets[tap * filled + i] = offsets[i] + offset;
      if (!averages_) continue;
      const R weight = axis.weight(window, tap);
      for (int i = table; i < table + filled; ++i)
        weights_[tap * filled + i] = weights_[i] * weight;
    }
  }
  return table;
}

template <class R>
void Tile<R>::list_repeats() {
  last_taps_.resize(packing_.lines);
  for (int line = 0; line < packing_.lines; ++line) {
    for (int axis = kColumns, rest = line; axis >= 0; --axis) {
      const int count = axis == kColumns ? packing_.cuts : outer_[axis].kernel;
      if (rest % count == count - 1) last_taps_[line] |= 1 << axis;
      rest /= count;
    }
  }
  for (int edges = 0; edges < 1 << kColumns; ++edges) {
    std::vector<int64_t>& offsets = repeats_[edges];
    offsets.push_back(0);
    for (int axis = 0; axis < kColumns; ++axis) {
      const size_t count = edges >> axis & 1 ? offsets.size() * outer_[axis].remainder : 0;
      for (size_t i = 0; i < count; ++i) offsets.push_back(offsets[i] + outer_[axis].stride);
    }
  }
}

template <class R>
int64_t Tile<R>::origin() const {
  int64_t offset = sample * sample_stride_;
  for (int axis = 0; axis < kColumns; ++axis) offset += outer_[axis].origin(index_[axis]);
  return offset + inner_.voxel(index_[kColumns] * packing_.blocks, 0) * inner_.stride;
}

template <class R>
void Tile<R>::start(TileRange run) {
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
  strips = (end - first) * unit_strips_, blocks = (end - first) * unit_blocks_;
  const bool in_row = level_ == kColumns;
  if (in_row) blocks = std::min<int64_t>(blocks, inner_.count - first * unit_blocks_);

  // Windows that reach outside have lines or a map of their own, and so a segment.
  const int64_t first_interior = in_row ? first_interior_ : outer_[level_].first_inside;
  const int64_t end_interior = in_row ? end_interior_ : outer_[level_].end_inside;
  segments_.clear(), tables_.resize(packing_.lines);
  while (unit < end) {
    bool is_inside = true;
    int edges = 0;
    for (int axis = 0; axis < kColumns; ++axis) {
      if (outer_[axis].holds(index_[axis])) continue;
      is_inside = false;
      if (outer_[axis].remainder) edges |= 1 << axis;
    }
    const bool is_interior = first_interior <= unit && unit < end_interior;
    const int units = is_interior ? std::min(end, end_interior) - unit : 1, done = unit - first;
    segments_.push_back(
        {origin(), units * unit_strips_, in_row && !is_interior ? units_ + lane_map_index(unit) : 0,
         is_inside ? 0 : add_table(false), done * unit_strips_, done * unit_blocks_, edges});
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
