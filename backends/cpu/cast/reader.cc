#include "cpu/cast/reader.h"

#include <atomic>

#include "cpu/scratch.h"
#include "cpu/threads.h"

namespace narrowcast::cpu {
namespace {

using formats::ceil_div;

// Narrower blocks have their scales spread over their columns, or most lanes would stand idle.
constexpr int64_t kNarrowestBlock = 16;

template <class T>
struct TileScratch {
  Scratch<T> cover, turned, in, out, wide_in, wide_out;
  Scratch<uint16_t> noise;

  static TileScratch& mine() {
    thread_local TileScratch scratch;
    return scratch;
  }
};

template <class T>
constexpr int kDtypeOf = sizeof(T) == 4 ? NC_F32 : NC_F64;

int64_t blocks_in(int64_t size, int64_t phase, int64_t extent) {
  return ceil_div(size + phase, extent);
}

template <class T>
void raise_to(T& shared, T value) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const std::atomic_ref<T> top(shared);
  T seen = top.load(std::memory_order_relaxed);
  while (formats::bit_cast<Bits>(seen) < formats::bit_cast<Bits>(value) &&
         !top.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

template <class T>
Factors<T> spread(const Factors<T>& factors, const Rect& rect) {
  const BlockGrid& blocks = factors.blocks;
  if (factors.in == nullptr || blocks.cols == 1 || blocks.cols >= kNarrowestBlock) return factors;
  auto& scratch = TileScratch<T>::mine();
  const int64_t rows = blocks_in(rect.rows, blocks.row_phase, blocks.rows);
  T* in = scratch.wide_in.get(rows * rect.cols);
  T* out = scratch.wide_out.get(rows * rect.cols);
  for (int64_t r = 0; r < rows; ++r) {
    int64_t block = r * factors.stride;
    for (int64_t c = 0, phase = blocks.col_phase; c < rect.cols; ++c) {
      in[r * rect.cols + c] = factors.in[block];
      out[r * rect.cols + c] = factors.out[block];
      if (++phase == blocks.cols) {
        phase = 0;
        ++block;
      }
    }
  }
  return {in, out, rect.cols, {blocks.rows, 1, blocks.row_phase, 0}};
}

// e8m0 is a float's exponent field, but for its two ends.
template <class T>
T e8m0_value(uint32_t code) {
  return formats::bit_cast<float>(code << 23 | (code == 0 || code == 255 ? 1U << 22 : 0));
}

}  // namespace

template <class T>
Reader<T>::Reader(const Source& source, const Layout& layout, int threads)
    : cast_(source.cast),
      layout_(layout),
      values_(Storage::of(source.values, cast_.format->element)),
      scales_(Storage::of(source.scales, cast_.format->scales[0].type)),
      scaler_(*cast_.format),
      rule_(cast_.format->element, cast_.rounding),
      is_direct_(values_.dtype == kDtypeOf<T> &&
                 (layout.cols().step.in == 1 || layout.cols().size == 1)) {
  const nc_format& format = *cast_.format;
  if (values_.dtype == NC_CODES) {
    rule_.rounding = kNoRounding;
    if (format.levels == 2) scaler_.tensor_scale = *static_cast<float*>(source.tensor_scale.data);
  } else if (format.levels > 0) {
    if (format.levels == 2) scaler_.fit_tensor(gather_maxima(layout.as_one_block(), threads)[0]);
    finds_scales_ = has_small_blocks(layout);
    if (!finds_scales_) {
      table_out_ = gather_maxima(layout, threads);
      table_in_.resize(table_out_.size());
      rounding_.scales(scaler_, layout.block_count(), table_out_.data(), table_in_.data());
    }
  }
  rule_.divides = divides_by_scale(scaler_);
  rule_.tensor_scale = scaler_.tensor_scale;
}

template <class T>
std::vector<T> Reader<T>::gather_maxima(const Layout& layout, int threads) const {
  std::vector<T> table(layout.block_count() + Scratch<T>::kSlack);
  const Tiling tiling(layout);
  parallel_for(threads, tiling.count(), kGrain / tiling.tile_size(),
               [&](int64_t tile, int64_t end) {
                 auto& scratch = TileScratch<T>::mine();
                 for (; tile < end; ++tile) {
                   const Rect rect = tiling.rect(tile);
                   const int64_t plane = tiling.plane(tile);
                   const BlockGrid grid = grid_over(rect, layout);
                   const int64_t rows = blocks_in(rect.rows, grid.row_phase, grid.rows);
                   const int64_t cols = blocks_in(rect.cols, grid.col_phase, grid.cols);
                   T* maxima = scratch.out.get(rows * cols);
                   T* buffer = scratch.cover.get(tiling.tile_size());
                   rounding_.maxima(fetch(plane, rect, buffer, rect.cols), grid, maxima);
                   T* first = &table[layout.at(plane, rect.row, rect.col).scale];
                   for (int64_t r = 0; r < rows; ++r) {
                     for (int64_t c = 0; c < cols; ++c) {
                       raise_to(first[r * layout.rows().step.scale + c * layout.cols().step.scale],
                                *maxima++);
                     }
                   }
                 }
               });
  return table;
}

template <class T>
Tile<const T> Reader<T>::fetch(int64_t plane, const Rect& rect, T* buffer,
                               int64_t buffer_stride) const {
  const int64_t offset = layout_.at(plane, rect.row, rect.col).in;
  const int64_t row_step = layout_.rows().step.in;
  const int64_t col_step = layout_.cols().step.in;
  if (is_direct_) {
    return {static_cast<const T*>(values_.data) + offset, rect.rows, rect.cols, row_step};
  }
  const Tile<T> tile = {buffer, rect.rows, rect.cols, buffer_stride};
  if (col_step == 1 || row_step != 1) {
    moves_.load(values_, offset, row_step, col_step, tile);
  } else if (values_.dtype == kDtypeOf<T>) {
    moves_.transpose({static_cast<const T*>(values_.data) + offset, rect.cols, rect.rows, col_step},
                     buffer, buffer_stride);
  } else {
    T* room = TileScratch<T>::mine().turned.get(rect.rows * rect.cols);
    const Tile<T> turned = {room, rect.cols, rect.rows, rect.rows};
    moves_.load(values_, offset, col_step, 1, turned);
    moves_.transpose(turned.view(), buffer, buffer_stride);
  }
  return tile.view();
}

template <class T>
BlockGrid Reader<T>::grid_over(const Rect& rect, const Layout& layout) const {
  const int64_t rows = layout.rows().extent;
  const int64_t cols = layout.cols().extent;
  return {rows, cols, rect.row % rows, rect.col % cols};
}

template <class T>
Rect Reader<T>::blocks_covering(const Rect& rect) const {
  const BlockGrid grid = grid_over(rect, layout_);
  const int64_t row = rect.row - grid.row_phase;
  const int64_t col = rect.col - grid.col_phase;
  return {
      row, col,
      std::min(formats::round_up(rect.rows + grid.row_phase, grid.rows), layout_.rows().size - row),
      std::min(formats::round_up(rect.cols + grid.col_phase, grid.cols),
               layout_.cols().size - col)};
}

template <class T>
Factors<T> Reader<T>::known_factors(int64_t plane, const Rect& rect) const {
  if (cast_.format->levels == 0) return {};
  auto& scratch = TileScratch<T>::mine();
  const BlockGrid grid = grid_over(rect, layout_);
  const int64_t rows = blocks_in(rect.rows, grid.row_phase, grid.rows);
  const int64_t cols = blocks_in(rect.cols, grid.col_phase, grid.cols);
  const int64_t first = layout_.at(plane, rect.row, rect.col).scale;
  const int64_t row_step = layout_.rows().step.scale;
  const int64_t col_step = layout_.cols().step.scale;
  const auto gather = [&](T* target, const auto& value_at) {
    for (int64_t r = 0; r < rows; ++r) {
      T* __restrict row = target + r * cols;
      const int64_t start = first + r * row_step;
      if (col_step == 1) {  // apart, so that the compiler vectorises it
        for (int64_t c = 0; c < cols; ++c) row[c] = value_at(start + c);
      } else {
        for (int64_t c = 0; c < cols; ++c) row[c] = value_at(start + c * col_step);
      }
    }
  };
  T* out = scratch.out.get(rows * cols);
  if (values_.dtype != NC_CODES) {
    T* in = scratch.in.get(rows * cols);
    gather(in, [&](int64_t i) { return table_in_[i]; });
    gather(out, [&](int64_t i) { return table_out_[i]; });
    return {in, out, cols, grid};
  }
  if (formats::has_flag(scales_.element, NC_EXPONENT_ONLY)) {
    gather(out, [&](int64_t i) { return e8m0_value<T>(static_cast<uint8_t*>(scales_.data)[i]); });
  } else {
    moves_.load(scales_, first, row_step, col_step, {out, rows, cols, cols});
  }
  return {out, out, cols, grid};
}

template <class T>
Factors<T> Reader<T>::read(int64_t plane, const Rect& rect, T* target, int64_t target_stride,
                           Walk walk) const {
  auto& scratch = TileScratch<T>::mine();
  RoundJob<T> job = {.source = {}, .target = {target, rect.rows, rect.cols, target_stride}};
  Factors<T> factors;
  if (finds_scales_) {
    const Rect cover = blocks_covering(rect);
    const BlockGrid grid = grid_over(rect, layout_);
    const int64_t cols = ceil_div(cover.cols, grid.cols);
    const int64_t count = cols * ceil_div(cover.rows, grid.rows);
    const auto all = fetch(plane, cover, scratch.cover.get(cover.rows * cover.cols), cover.cols);
    T* in = scratch.in.get(count);
    T* out = scratch.out.get(count);
    rounding_.maxima(all, {grid.rows, grid.cols}, out);
    rounding_.scales(scaler_, count, out, in);
    factors = {in, out, cols, grid};
    job.source = {all.row(grid.row_phase) + grid.col_phase, rect.rows, rect.cols, all.stride};
  } else {
    job.source = walk.bypass_cache
                     ? fetch(plane, rect, scratch.cover.get(rect.rows * rect.cols), rect.cols)
                     : fetch(plane, rect, target, target_stride);
    factors = known_factors(plane, rect);
  }
  if (rule_.rounding == kNoRounding && (factors.in == nullptr || walk.elements)) return factors;

  job.factors = spread(factors, rect);
  if (rule_.rounding == NC_ROUND_STOCHASTIC) {
    job.noise = {cast_.seed, cast_.stream,
                 cast_.offset + layout_.at(plane, rect.row, rect.col).index,
                 static_cast<uint64_t>(layout_.rows().step.index), scratch.noise.get(rect.cols)};
  }
  const bool goes_down = walk.goes_down || rect.cols == layout_.cols().size;
  const int64_t next = goes_down ? rect.rows * job.source.stride : rect.cols;
  job.traffic = {is_direct_ ? next : 0, walk.bypass_cache};
  RoundRule<T> rule = rule_;
  rule.keeps_elements = walk.elements;
  rounding_.round(rule, job);
  return factors;
}

template <class T>
Writer<T>::Writer(const nc_format& format, const nc_tensor& out)
    : storage_(Storage::of(out, format.element)) {
  if (out.dtype != NC_CODES && formats::bytes_of(out.dtype) < static_cast<int>(sizeof(T))) {
    narrowing_ = RoundRule<T>::to_output(format, out.dtype);
  }
}

template <class T>
void Writer<T>::write(Tile<T> tile, int64_t offset, int64_t row_stride, int64_t col_stride) const {
  if (narrowing_) round_kernels<T>().round(*narrowing_, {tile.view(), tile});
  move_kernels<T>().store(tile.view(), storage_, offset, row_stride, col_stride);
}

template class Reader<float>;
template class Reader<double>;
template class Writer<float>;
template class Writer<double>;

}  // namespace narrowcast::cpu
