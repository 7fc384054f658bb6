// Finding a block's group in a grouped GEMM, whose sizes the host never sees.
#pragma once

#include "formats/bits.h"

namespace narrowcast::gpu {

struct Group {
  int64_t index = 0;
  int64_t begin = 0;
  int64_t size = 0;

  // Cut every group into pieces of `length`. Numbered from here on, no two groups' pieces collide
  // and no prefix sum is needed; at most one number to a group stays unused.
  NC_PORTABLE int64_t first_piece(int64_t length) const { return begin / length + index; }
};

struct Groups {
  const int32_t* ends = nullptr;
  int64_t count = 0;  // 0 if nothing is grouped
  int64_t size = 0;   // of the grouped axis

  NC_PORTABLE int64_t pieces(int64_t length) const { return size / length + count; }

  // Lies within the axis even if the offsets are bad.
  NC_PORTABLE Group at(int64_t index) const {
    const int64_t begin = index == 0 ? 0 : clamped(ends[index - 1]);
    return {index, begin, formats::larger<int64_t>(clamped(ends[index]) - begin, 0)};
  }

  NC_PORTABLE Group owner_of(int64_t piece, int64_t length) const {
    int64_t low = 0;
    for (int64_t high = count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      if (clamped(ends[middle - 1]) / length + middle <= piece) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return at(low);
  }

  NC_PORTABLE int64_t clamped(int64_t end) const {
    return formats::smaller(formats::larger<int64_t>(end, 0), size);
  }
};

}  // namespace narrowcast::gpu
