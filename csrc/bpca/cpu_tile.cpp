#include "bpca/tile.h"

namespace hpkern::bpca {

template <class R>
Tile<R>::Axis::Axis(const Windows::Axis& axis, int64_t count) : Windows::Axis(axis), count(count) {
  const int64_t origins = size + padding - (kernel - 1) * dilation;
  first_inside = ceil_div(padding, step);
  end_inside = std::min(ceil_div(std::max<int64_t>(origins, 0), step), count);
}

// The one that a window's tap stands for.
template <class R>
int64_t Tile<R>::Axis::voxel(int64_t window, int64_t tap) const {
  return std::clamp<int64_t>(window * step - padding + tap * dilation, 0, size - 1);
}

template <class R>
Tile<R>::Tile(const Windows& x, const Packing<R>& packing, int most_slots)
    : packing_(packing), data_(x.data), sample_stride_(x.stride[0]) {
  last_roomy_ = (x.size[0] - 1) * sample_stride_ + 1 - kLanes<R>;
  for (int index = 0; index < 4; ++index) {
    const Axis axis(x.axes[index], x.size[1 + index]);
    last_roomy_ += (axis.size - 1) * axis.stride;
    (!packing.fits ? outer_[index] : index < 3 ? outer_[index + 1] : inner_) = axis;
  }
  if (inner_.stride != 1) last_roomy_ = -1;
  for (int axis = 0; axis < kColumns; ++axis) counts_[axis] = outer_[axis].count;
  const int64_t columns = counts_[kColumns] = ceil_div(inner_.count, packing.blocks);

  first_alike_ = ceil_div(inner_.first_inside, packing.blocks);
  repeats_ = std::max<int64_t>(inner_.end_inside / packing.blocks - first_alike_ - 1, 0);
  cuts_.reserve(columns - repeats_);
  for (int64_t column = 0; column < columns; column += column == first_alike_ ? 1 + repeats_ : 1) {
    cuts_.push_back(cut_at(column, !x.tiles));
  }

  unit_blocks_ = packing.blocks;
  while (level_ > 0 && unit_slots_ * counts_[level_] <= most_slots) {
    const bool is_row = level_ == kColumns;
    if (!is_row && !(outer_[level_].holds(0) && outer_[level_].holds(counts_[level_] - 1))) break;
    unit_blocks_ = is_row ? inner_.count : unit_blocks_ * counts_[level_];
    unit_slots_ *= counts_[level_--];
  }
  units_ = ceil_div(counts_[level_], ceil_div(counts_[level_], most_slots / unit_slots_));
  tiles_per_sample = ceil_div(counts_[level_], units_);
  for (int axis = 0; axis < level_; ++axis) tiles_per_sample *= counts_[axis];

  // All tiles have the same places, unless they are parts of rows.
  places_.reserve(units_ * unit_slots_);
  if (level_ < kColumns) place_columns(0, columns);
  for (int axis = kColumns - 1; axis >= level_; --axis) {
    const size_t within = places_.size();
    places_.resize(within * (axis == level_ ? units_ : counts_[axis]));
    for (size_t i = within; i < places_.size(); ++i) {
      places_[i] = places_[i - within];
      places_[i].first_block += within / columns * inner_.count;
      places_[i].offset += outer_[axis].step * outer_[axis].stride;
    }
  }
  add_table(true);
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
  size_t terms[kLanes<R>] = {};
  for (int lane = 0; lane < cut.lanes; ++lane) {
    const int voxel =
        inner_.voxel(first + packing_.block_of_lane[lane], packing_.tap_of_lane[lane]) - begin;
    cut.gather[lane] = voxel;
    cut.is_in_order &= voxel == lane;
    if (!adds) continue;
    if (terms[voxel] == cut.scatter.size()) cut.scatter.push_back(Indices<R>{} - 1);
    cut.scatter[terms[voxel]++][voxel] = lane;
  }
  return cut;
}

template <class R>
void Tile<R>::place_columns(int64_t first, int64_t end) {
  places_.clear();
  for (int64_t column = first; column < end; ++column) {
    const int64_t kind = column - std::clamp<int64_t>(column - first_alike_, 0, repeats_);
    places_.push_back({inner_.voxel(column * packing_.blocks, 0) * inner_.stride, &cuts_[kind],
                       static_cast<int>((column - first) * packing_.blocks)});
  }
}

// Lists the offsets of the lines from a window's origin: of any window inside, or of this one.
template <class R>
int Tile<R>::add_table(bool is_inside) {
  const int table = tables_.size();
  tables_.resize(table + packing_.lines);
  int64_t* const offsets = tables_.data() + table;
  for (int index = 3, filled = 1; index >= 0; filled *= outer_[index--].kernel) {
    const Axis& axis = outer_[index];
    for (int tap = axis.kernel - 1; tap >= 0; --tap) {
      const int64_t offset =
          is_inside ? tap * axis.dilation * axis.stride
                    : axis.voxel(index_[index], tap) * axis.stride - axis.origin(index_[index]);
      for (int line = 0; line < filled; ++line)
        offsets[tap * filled + line] = offsets[line] + offset;
    }
  }
  return table;
}

template <class R>
int64_t Tile<R>::origin() const {
  int64_t offset = sample * sample_stride_;
  for (int axis = 0; axis < kColumns; ++axis) offset += outer_[axis].origin(index_[axis]);
  return offset;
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
  if (level_ == kColumns) {
    place_columns(first, end);
    blocks = std::min<int64_t>(blocks, inner_.count - first * unit_blocks_);
  }

  // Windows that reach outside have lines of their own.
  sheets_.clear(), tables_.resize(packing_.lines);
  while (unit < end) {
    bool is_inside = true;
    for (int axis = 0; axis < kColumns; ++axis) is_inside &= outer_[axis].holds(index_[axis]);
    int64_t alike = end - unit;
    if (level_ < kColumns) {
      alike = outer_[level_].holds(unit) ? std::min(alike, outer_[level_].end_inside - unit) : 1;
    }
    const auto count = [](int64_t value) { return static_cast<int>(value); };
    sheets_.push_back({origin(), count(alike * unit_slots_), is_inside ? 0 : add_table(false),
                       count((unit - first) * unit_slots_), count((unit - first) * unit_blocks_)});
    unit += alike;
  }

  for (int axis = level_; axis > 0 && index_[axis] == counts_[axis]; --axis) {
    index_[axis] = 0, ++index_[axis - 1];
  }
  to_next_tile_ = origin() - start;
  if (level_ == kColumns)
    to_next_tile_ += inner_.voxel(unit * unit_blocks_, 0) * inner_.stride - places_[0].offset;
  return true;
}

template <class R>
Scores<R>::Scores(const Tensor& tensor, int most_blocks)
    : data_(tensor.data),
      dtype_(tensor.dtype),
      sample_stride_(tensor.stride[0]),
      values_(tensor ? most_blocks + kLanes<R> : 0) {
  if (tensor && (dtype_ == DType::kFloat64) != std::is_same_v<R, double>) {
    throw std::invalid_argument("float64 tensors cannot be mixed with others");
  }
  // Axes that continue one another are merged, for longer rows.
  for (int axis = 4, filled = 0; axis >= 1; --axis) {
    if (tensor.size[axis] <= 1) continue;
    if (filled && tensor.stride[axis] == size_[filled - 1] * stride_[filled - 1]) {
      size_[filled - 1] *= tensor.size[axis];
    } else {
      size_[filled] = tensor.size[axis];
      stride_[filled++] = tensor.stride[axis];
    }
  }
}

namespace {

template <bool Writes, class T, class R>
void move_row(T* stored, int64_t step, R* values, int count) {
  const auto move = [=]<int N>(int64_t i) HPKERN_INLINE_LAMBDA {
    if (N == kLanes<R>) prefetch(stored, i + count);  // where the next tile's probably are
    if constexpr (Writes) {
      simd::store(stored + i * step, simd::load<N>(values + i));
    } else {
      simd::store(values + i, simd::load<N>(stored + i * step));
    }
  };
  if (step == 1) return simd::for_each_vector<kLanes<R>>(0, count, move);
  if (step == 0 && !Writes) return std::fill(values, values + count, simd::load<1>(stored)[0]);
  simd::for_each_vector<1>(0, count, move);
}

}  // namespace

template <class R>
template <bool Writes>
void Scores<R>::move(const Tile<R>& tile) {
  for (int done = 0, count; done < tile.blocks; done += count) {
    int64_t at = tile.sample * sample_stride_, rest = tile.first_block + done;
    count = std::min<int64_t>(size_[0] - rest % size_[0], tile.blocks - done);
    for (int axis = 0; rest; rest /= size_[axis++]) at += rest % size_[axis] * stride_[axis];
    dispatch_float(dtype_, [&]<class T>() {
      if constexpr (std::is_same_v<Real<T>, R>) {
        move_row<Writes>(static_cast<T*>(data_) + at, stride_[0], values() + done, count);
      }
    });
  }
}

template class Tile<float>;
template class Tile<double>;
template class Scores<float>;
template class Scores<double>;
template void Scores<float>::move<false>(const Tile<float>&);
template void Scores<float>::move<true>(const Tile<float>&);
template void Scores<double>::move<false>(const Tile<double>&);
template void Scores<double>::move<true>(const Tile<double>&);

}  // namespace hpkern::bpca
