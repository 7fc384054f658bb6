// The general GEMM: operands are rounded or decoded as they are packed into panels.
#include <algorithm>

#include "cpu/gemm/drivers.h"
#include "cpu/gemm/operand.h"
#include "cpu/threads.h"

namespace narrowcast::cpu {
namespace {

using formats::ceil_div;
using formats::round_up;

// The panel that threads share lives in the last-level cache.
constexpr int64_t kSharedFloats = 1 << 20;
// A multiple of every tile side, so that threads can pack pieces of a panel apart.
constexpr int64_t kPiece = 192;

// The size of even parts of at most `most`, in whole `unit`s, whose count suits the threads.
int64_t even_part(int64_t total, int64_t most, int64_t unit, int64_t threads = 1) {
  return round_up(ceil_div(total, round_up(ceil_div(total, most), threads)), unit);
}

// Floats that a panel needs, in either of its layouts, rounded to cache lines.
int64_t panel_size(int64_t count, int64_t unit, int64_t depth) {
  return round_up(round_up(count, unit) * panel_stride(depth), 16);
}

// How one side is cut up.
struct Cut {
  int64_t total;
  int64_t unit;  // the register tile's side
  int64_t part = 0;
  int64_t floats = 0;  // in one part's panel

  void split(int64_t most, int64_t depth, int64_t threads = 1) {
    part = even_part(total, most, unit, threads);
    floats = panel_size(part, unit, depth);
  }
  int64_t parts() const { return ceil_div(total, part); }
  int64_t size_at(int64_t first) const { return std::min(part, total - first); }
};

struct Blocking {
  Cut a;
  Cut b;
  int64_t shared_chunks = 0;  // of K, packed between two barriers
  int64_t shared_floats = 0;
  int64_t own_floats;

  Blocking(const Schedule& schedule, const GemmSizes& sizes)
      : a{sizes.m, schedule.tile->rows}, b{sizes.n, schedule.tile->cols} {
    const int64_t depth = schedule.depth;
    if (schedule.split == Split::tiles) {
      // A streams past B's block, so it may be longer: each repacking then serves more work.
      b.split(schedule.block, depth);
      const bool has_enough = sizes.batch * b.parts() % sizes.threads == 0 ||
                              sizes.batch * b.parts() >= 4L * sizes.threads;
      a.split(4 * schedule.block, depth, has_enough ? 1 : sizes.threads);
      own_floats = a.floats + b.floats;
      return;
    }
    Cut& shared = schedule.split == Split::share_a ? a : b;
    Cut& own = schedule.split == Split::share_a ? b : a;
    shared.split(kSharedFloats / depth, depth);
    own.split(schedule.block, depth, sizes.threads);
    shared_chunks = std::clamp<int64_t>(kSharedFloats / shared.floats, 1, ceil_div(sizes.k, depth));
    shared_floats = shared_chunks * shared.floats;
    own_floats = own.floats;
  }
};

// Packs one side into panels, as PanelProduct describes them.
class Packer {
 public:
  Packer(const GemmJob& job, Side side)
      : operand_(job.problem, side, Operand::prefers_k_down(job.problem, side)),
        unit_(side == Side::a ? job.schedule.tile->rows : job.schedule.tile->cols),
        interleave_(side == Side::a ? job.schedule.tile->interleave_a
                                    : job.schedule.tile->interleave_b),
        row_stride_(side == Side::a && !operand_.is_k_down() ? panel_stride(job.schedule.depth)
                                                             : 0) {}

  int64_t row_stride() const { return row_stride_; }
  // Where a panel's row or column `index`, a multiple of the tile's side, starts.
  int64_t offset(int64_t index, int64_t depth) const {
    return index * (row_stride_ != 0 ? row_stride_ : depth);
  }

  void pack(int64_t batch, const Range& range, float* panel) const {
    if (operand_.is_k_down()) return pack_interleaving(batch, range, panel);
    const int64_t slab = round_up(row_stride_ != 0 ? operand_.slab_rows() : 16, unit_);
    for (int64_t i = 0; i < range.count; i += slab) {
      const Range part = {range.first + i, std::min(slab, range.count - i), range.k, range.depth};
      float* target = panel + offset(i, range.depth);
      if (row_stride_ == 0) {
        pack_transposing(operand_.view(batch, part), target);
        continue;
      }
      operand_.copy(batch, part, target, row_stride_);
      std::fill(target + part.count * row_stride_,
                target + round_up(part.count, unit_) * row_stride_, 0.0F);
    }
  }

 private:
  void pack_interleaving(int64_t batch, const Range& range, float* panel) const {
    const int64_t slab = operand_.is_plain() ? range.depth : operand_.slab_rows();
    for (int64_t k = 0; k < range.depth; k += slab) {
      const Range part = {range.first, range.count, range.k + k, std::min(slab, range.depth - k)};
      interleave_(operand_.view(batch, part), panel + k * unit_, unit_ * range.depth);
    }
  }

  void pack_transposing(Tile<const float> tile, float* panel) const {
    for (int64_t i = 0; i < tile.rows; i += unit_) {
      const int64_t rows = std::min(unit_, tile.rows - i);
      float* strip = panel + i * tile.cols;
      if (rows < unit_) std::fill_n(strip, unit_ * tile.cols, 0.0F);
      move_kernels<float>().transpose({tile.row(i), rows, tile.cols, tile.stride}, strip, unit_);
    }
  }

  Operand operand_;
  int64_t unit_;
  Interleave interleave_;
  int64_t row_stride_;
};

class PackedGemm {
 public:
  explicit PackedGemm(const GemmJob& job)
      : job_(job), cuts_(job.schedule, job.sizes), a_(job, Side::a), b_(job, Side::b) {}

  void run(const Team& team) const {
    float* own = job_.workspace + cuts_.shared_floats + team.thread() * cuts_.own_floats;
    if (job_.schedule.split == Split::tiles) return run_tiles(team, own);
    const Cut& shared = shares_a() ? cuts_.a : cuts_.b;
    const int64_t span = cuts_.shared_chunks * job_.schedule.depth;
    for (int64_t batch = 0; batch < job_.sizes.batch; ++batch) {
      for (int64_t first = 0; first < shared.total; first += shared.part) {
        for (int64_t k = 0; k < job_.sizes.k; k += span) {
          run_shared(team, batch,
                     {first, shared.size_at(first), k, std::min(span, job_.sizes.k - k)}, own);
        }
      }
    }
  }

 private:
  bool shares_a() const { return job_.schedule.split == Split::share_a; }

  Range chunk_at(int64_t first, int64_t count, int64_t k) const {
    return {first, count, k, std::min(job_.schedule.depth, job_.sizes.k - k)};
  }

  void multiply(int64_t batch, const Range& rows, const float* a, const Range& cols,
                const float* b) const {
    job_.schedule.tile->multiply(
        {a, b, rows.count, cols.count, rows.depth, a_.row_stride(),
         job_.schedule.split != Split::share_b,
         job_.output_of(batch).for_chunk(rows.k).at(rows.first, cols.first)});
  }

  void run_tiles(const Team& team, float* a) const {
    float* b = a + cuts_.a.floats;
    const int64_t per_matrix = cuts_.a.parts() * cuts_.b.parts();
    team.share(job_.sizes.batch * per_matrix, [&](int64_t task) {
      const int64_t batch = task / per_matrix;
      const int64_t row = task % per_matrix / cuts_.b.parts() * cuts_.a.part;
      const int64_t col = task % cuts_.b.parts() * cuts_.b.part;
      for (int64_t k = 0; k < job_.sizes.k; k += job_.schedule.depth) {
        const Range rows = chunk_at(row, cuts_.a.size_at(row), k);
        const Range cols = chunk_at(col, cuts_.b.size_at(col), k);
        a_.pack(batch, rows, a);
        b_.pack(batch, cols, b);
        multiply(batch, rows, a, cols, b);
      }
    });
  }

  // Packs `span` of the shared side, one panel per chunk of K, and multiplies the other side by it.
  void run_shared(const Team& team, int64_t batch, const Range& span, float* own_panel) const {
    const Packer& shared = shares_a() ? a_ : b_;
    const Packer& own = shares_a() ? b_ : a_;
    const Cut& own_cut = shares_a() ? cuts_.b : cuts_.a;
    const int64_t depth = job_.schedule.depth;
    const int64_t chunks = ceil_div(span.depth, depth);
    const auto panel = [&](int64_t chunk) {
      return job_.workspace + chunk * (shares_a() ? cuts_.a : cuts_.b).floats;
    };
    const int64_t pieces = ceil_div(span.count, kPiece);
    team.share(chunks * pieces, [&](int64_t task) {
      const int64_t at = task / chunks * kPiece;
      const Range piece = chunk_at(span.first + at, std::min(kPiece, span.count - at),
                                   span.k + task % chunks * depth);
      shared.pack(batch, piece, panel(task % chunks) + shared.offset(at, piece.depth));
    });
    team.share(own_cut.parts(), [&](int64_t task) {
      const int64_t first = task * own_cut.part;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const Range mine = chunk_at(first, own_cut.size_at(first), span.k + chunk * depth);
        const Range theirs = chunk_at(span.first, span.count, mine.k);
        own.pack(batch, mine, own_panel);
        shares_a() ? multiply(batch, theirs, panel(chunk), mine, own_panel)
                   : multiply(batch, mine, own_panel, theirs, panel(chunk));
      }
    });
  }

  const GemmJob& job_;
  Blocking cuts_;
  Packer a_;
  Packer b_;
};

}  // namespace

int64_t packed_workspace(const Schedule& schedule, const GemmSizes& sizes) {
  const Blocking blocking(schedule, sizes);
  return blocking.shared_floats + sizes.threads * blocking.own_floats;
}

void run_packed(const GemmJob& job) {
  const PackedGemm gemm(job);
  run_team(job.sizes.threads, [&](const Team& team) { gemm.run(team); });
}

}  // namespace narrowcast::cpu
