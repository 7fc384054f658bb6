#include "emulator/matrix.h"

#include <bit>

namespace narrowcast::emulator {
namespace {

constexpr int kSize = 16;

// A lane, and the number of an element among those that it holds.
struct Holder {
  int lane;
  int element;
};

float bf16_at(const uint32_t* words, int element) {
  return std::bit_cast<float>(words[element / 2] >> (element % 2 * 16) << 16);
}

// `a_of(i, k)`, `b_of(j, k)` and `d_of(i, j)` give the holders.
template <int kCols>
void multiply(LaneData* lanes, auto a_of, auto b_of, auto d_of) {
  float b[kSize][kCols];
  for (int k = 0; k < kSize; ++k) {
    for (int j = 0; j < kCols; ++j) b[k][j] = bf16_at(lanes[b_of(j, k).lane].b, b_of(j, k).element);
  }
  for (int i = 0; i < kSize; ++i) {
    float row[kCols] = {};
    for (int k = 0; k < kSize; ++k) {
      const float a = bf16_at(lanes[a_of(i, k).lane].a, a_of(i, k).element);
      for (int j = 0; j < kCols; ++j) row[j] += a * b[k][j];
    }
    for (int j = 0; j < kCols; ++j) lanes[d_of(i, j).lane].sums[d_of(i, j).element] += row[j];
  }
}

}  // namespace

// PTX ISA, "Matrix Fragments for mma.m16n8k16": a group of four lanes shares a row or a column.
void mma_m16n8k16(LaneData* lanes) {
  multiply<8>(
      lanes,
      [](int i, int k) {
        return Holder{i % 8 * 4 + k % 8 / 2, k / 8 * 4 + i / 8 * 2 + k % 2};
      },
      [](int j, int k) {
        return Holder{j * 4 + k % 8 / 2, k / 8 * 2 + k % 2};
      },
      [](int i, int j) {
        return Holder{i % 8 * 4 + j / 2, i / 8 * 2 + j % 2};
      });
}

// CDNA ISA, "Matrix Arithmetic Instructions".
void mfma_16x16x16(LaneData* lanes) {
  const auto input = [](int line, int k) { return Holder{k / 4 * 16 + line, k % 4}; };
  multiply<kSize>(lanes, input, input, [](int i, int j) { return Holder{i / 4 * 16 + j, i % 4}; });
}

// RDNA 3 ISA, "Wave Matrix Multiply Accumulate". Inputs must be repeated in the upper half of the
// wave, so this takes them from both halves in turn.
void wmma_gfx11(LaneData* lanes) {
  const auto input = [](int line, int k) { return Holder{k % 2 * 16 + line, k}; };
  multiply<kSize>(lanes, input, input, [](int i, int j) { return Holder{i % 2 * 16 + j, i / 2}; });
}

// RDNA 4 ISA, the same chapter.
void wmma_gfx12(LaneData* lanes) {
  const auto input = [](int line, int k) {
    return Holder{k / 4 % 2 * 16 + line, k / 8 * 4 + k % 4};
  };
  multiply<kSize>(lanes, input, input, [](int i, int j) { return Holder{i / 8 * 16 + j, i % 8}; });
}

}  // namespace narrowcast::emulator
