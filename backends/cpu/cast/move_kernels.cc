// Between memory and tiles: conversion, packing of codes, and transposition.
#include <algorithm>

#include "cpu/cast/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/cast/move_kernels.cc"
#include <hwy/foreach_target.h>  // before highway.h

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {
namespace {

// Codes pass through a buffer of this many; a multiple of 8, so every chunk starts on a byte.
constexpr int64_t kChunk = 256;

// Between values and codes, by arithmetic: a table would need gathers.
template <class T>
class Codec {
 public:
  using Code = hwy::MakeSigned<T>;

  explicit Codec(const nc_element& element) : e_(element) {}

  HWY_INLINE void decode(const Code* codes, int64_t count, T* values) const {
    const Tag<T> d;
    const Tag<Code> di;
    if (e_.kind == NC_INTEGER) {
      const auto sign = code(1ULL << (e_.bits - 1));
      const auto step = power(-e_.bias);
      return for_each_vector<T>(count, [&](int64_t i, auto io) HWY_ATTR NC_INLINE_LAMBDA {
        const auto integer = hn::Sub(hn::Xor(hn::Load(di, codes + i), sign), sign);
        io.store(hn::Mul(hn::ConvertTo(d, integer), step), values + i);
      });
    }
    const bool is_ieee = e_.specials == NC_SPECIALS_IEEE;
    const auto mask = code(formats::magnitude_mask(e_));
    const auto largest = code(formats::largest_code(e_));
    const auto infinity = code(is_ieee ? formats::infinity_code(e_) : ~0ULL);
    const auto signed_nan = code(e_.specials == NC_SPECIALS_FNUZ ? formats::sign_code(e_) : 0);
    const auto first_normal =
        code(formats::has_flag(e_, NC_EXPONENT_ONLY) ? 0 : 1ULL << e_.mantissa_bits);
    const auto subnormal_step = formats::has_flag(e_, NC_NO_SUBNORMALS)
                                    ? all<T>(0)
                                    : power(formats::min_exponent(e_) - e_.mantissa_bits);
    const auto rebias = code(static_cast<uint64_t>(kBias - e_.bias) << kMantissa);
    const int widen = kMantissa - e_.mantissa_bits;
    const int sign_shift = kSignBit - (e_.bits - 1);
    const bool is_fnuz = e_.specials == NC_SPECIALS_FNUZ;
    for_each_vector<T>(count, [&](int64_t i, auto io) HWY_ATTR NC_INLINE_LAMBDA {
      const auto whole = hn::Load(di, codes + i);
      const auto rest = hn::And(whole, mask);
      const auto sign = hn::BitCast(d, hn::ShiftLeftSame(hn::Xor(whole, rest), sign_shift));
      auto value = hn::IfThenElse(hn::RebindMask(d, hn::Lt(rest, first_normal)),
                                  hn::Mul(hn::ConvertTo(d, rest), subnormal_step),
                                  hn::BitCast(d, hn::Add(hn::ShiftLeftSame(rest, widen), rebias)));
      value = hn::Or(value, sign);
      const auto special = is_fnuz ? hn::Eq(whole, signed_nan) : hn::Gt(rest, largest);
      if (HWY_UNLIKELY(!hn::AllFalse(di, special))) {
        value = hn::IfThenElse(hn::RebindMask(d, special), all(T(formats::kNan)), value);
        value = hn::IfThenElse(hn::RebindMask(d, hn::Eq(rest, infinity)),
                               hn::Or(all(T(formats::kInfinity)), sign), value);
      }
      io.store(value, values + i);
    });
  }

  HWY_INLINE void encode(const T* values, int64_t count, Code* codes) const {
    const Tag<Code> di;
    if (e_.kind == NC_INTEGER) {
      const auto steps = power(e_.bias);
      const auto mask = code(formats::low_bits(e_.bits));
      return for_each_vector<T>(count, [&](int64_t i, auto io) HWY_ATTR NC_INLINE_LAMBDA {
        const auto value = io.load(values + i);
        const auto number = hn::IfThenZeroElse(hn::IsNaN(value), value);
        hn::Store(hn::And(hn::ConvertTo(di, hn::Mul(number, steps)), mask), di, codes + i);
      });
    }
    const auto min_normal = power(formats::min_exponent(e_));
    const auto per_normal = power(-formats::min_exponent(e_));
    const auto steps = power(e_.mantissa_bits);
    const auto rebias = code(static_cast<uint64_t>(kBias - e_.bias) << e_.mantissa_bits);
    const auto sign_code = code(formats::sign_code(e_));
    const auto infinity = code(formats::infinity_code(e_));
    const auto nan = code(formats::nan_code(e_));
    const int narrow = kMantissa - e_.mantissa_bits;
    for_each_vector<T>(count, [&](int64_t i, auto io) HWY_ATTR NC_INLINE_LAMBDA {
      const auto value = io.load(values + i);
      const auto size = hn::Abs(value);
      const auto is_small = hn::Lt(size, min_normal);
      const auto small = hn::Mul(hn::Mul(hn::IfThenElseZero(is_small, size), per_normal), steps);
      auto result =
          hn::IfThenElse(hn::RebindMask(di, is_small), hn::ConvertTo(di, small),
                         hn::Sub(hn::ShiftRightSame(hn::BitCast(di, size), narrow), rebias));
      result = hn::IfThenElse(hn::RebindMask(di, hn::IsInf(value)), infinity, result);
      result = hn::Or(result, hn::And(hn::BroadcastSignBit(hn::BitCast(di, value)), sign_code));
      hn::Store(hn::IfThenElse(hn::RebindMask(di, hn::IsNaN(value)), nan, result), di, codes + i);
    });
  }

 private:
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr int kSignBit = sizeof(T) * 8 - 1;

  static HWY_INLINE Vec<Code> code(uint64_t bits) { return all(static_cast<Code>(bits)); }
  static HWY_INLINE Vec<T> power(int exponent) {
    return all(static_cast<T>(formats::power_of_two(exponent)));
  }

  nc_element e_;
};

// The plain loops from here on are written for the compiler to vectorise, for each target.
template <class From, class To, class Convert>
HWY_INLINE void convert_row(const From* HWY_RESTRICT from, int64_t from_stride, To* HWY_RESTRICT to,
                            int64_t to_stride, int64_t count, const Convert& convert) {
  if (from_stride == 1 && to_stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = convert(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = convert(from[i * from_stride]);
  }
}

template <class From, class To>
HWY_INLINE void cast_row(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                         int64_t count) {
  convert_row(from, from_stride, to, to_stride, count, [](From x) { return static_cast<To>(x); });
}

template <class Code>
HWY_INLINE void unpack(const Storage& storage, int64_t offset, int64_t stride, int64_t count,
                       Code* HWY_RESTRICT codes) {
  const int bits = storage.element.bits;
  const auto* HWY_RESTRICT bytes =
      static_cast<const uint8_t*>(storage.data) + ((offset * bits) >> 3);
  if (bits == 8) return cast_row(bytes, stride, codes, 1, count);
  if (storage.dtype != NC_CODES) {
    return cast_row(static_cast<const uint16_t*>(storage.data) + offset, stride, codes, 1, count);
  }
  int64_t done = 0;
  if (stride == 1 && (offset * bits) % 8 == 0) {
    if (bits == 4) {
      done = count / 2 * 2;
      for (int64_t i = 0; i < count / 2; ++i) {
        codes[2 * i] = bytes[i] & 15;
        codes[2 * i + 1] = bytes[i] >> 4;
      }
    } else if (bits == 16) {
      done = count;
      for (int64_t i = 0; i < count; ++i) codes[i] = bytes[2 * i] | bytes[2 * i + 1] << 8;
    } else if (bits < 8) {
      // Eight codes at a time, while a whole word can be read.
      for (; (count - done) * bits >= 64; done += 8, bytes += bits) {
        uint64_t word = 0;
        std::memcpy(&word, bytes, 8);
        for (int i = 0; i < 8; ++i)
          codes[done + i] = static_cast<Code>(word >> (i * bits)) & ((1 << bits) - 1);
      }
    }
  }
  for (int64_t i = done; i < count; ++i) {
    codes[i] = static_cast<Code>(formats::load_code(storage.data, offset + i * stride, bits));
  }
}

// `codes` is followed by zeros up to the end of its last group.
template <class Code>
HWY_INLINE void pack(const Code* HWY_RESTRICT codes, int64_t count, const Storage& storage,
                     int64_t offset, int64_t stride) {
  const int bits = storage.element.bits;
  auto* HWY_RESTRICT bytes = static_cast<uint8_t*>(storage.data) + ((offset * bits) >> 3);
  if (bits == 8) return cast_row(codes, 1, bytes, stride, count);
  if (storage.dtype != NC_CODES) {
    return cast_row(codes, 1, static_cast<uint16_t*>(storage.data) + offset, stride, count);
  }
  if (bits == 16) {  // codes need not be aligned
    for (int64_t i = 0; i < count; ++i) {
      const auto code = static_cast<uint16_t>(codes[i]);
      std::memcpy(bytes + 2 * i, &code, sizeof code);
    }
    return;
  }
  if (bits == 4) {
    for (int64_t i = 0; i < (count + 1) / 2; ++i) {
      bytes[i] = static_cast<uint8_t>(codes[2 * i] | codes[2 * i + 1] << 4);
    }
    return;
  }
  const int64_t padded = formats::round_up(count, formats::codes_per_group(bits));
  uint64_t window = 0;
  int filled = 0;
  for (int64_t i = 0; i < padded; ++i) {
    window |= uint64_t{static_cast<uint32_t>(codes[i])} << filled;
    if ((filled += bits) < 32) continue;
    std::memcpy(bytes, &window, 4);
    bytes += 4;
    window >>= 32;
    filled -= 32;
  }
  std::memcpy(bytes, &window, filled / 8);
}

template <class T>
void load(const Storage& storage, int64_t offset, int64_t row_stride, int64_t stride,
          Tile<T> tile) {
  const Codec<T> codec(storage.element);
  alignas(64) std::array<typename Codec<T>::Code, kChunk> codes{};
  for (int64_t r = 0; r < tile.rows; ++r, offset += row_stride) {
    T* row = tile.row(r);
    if (storage.dtype == NC_F32) {
      cast_row(static_cast<const float*>(storage.data) + offset, stride, row, 1, tile.cols);
    } else if (storage.dtype == NC_F64) {
      convert_row(
          static_cast<const double*>(storage.data) + offset, stride, row, 1, tile.cols,
          [](double x) { return static_cast<T>(sizeof(T) == 4 ? formats::to_float(x) : x); });
    } else if (storage.dtype == NC_BF16) {
      convert_row(static_cast<const uint16_t*>(storage.data) + offset, stride, row, 1, tile.cols,
                  [](uint32_t x) { return formats::bit_cast<float>(x << 16); });
    } else {
      for (int64_t c = 0; c < tile.cols; c += kChunk) {
        const int64_t count = std::min(kChunk, tile.cols - c);
        unpack(storage, offset + c * stride, stride, count, codes.data());
        codec.decode(codes.data(), count, row + c);
      }
    }
  }
}

template <class T>
void store(Tile<const T> tile, const Storage& storage, int64_t offset, int64_t row_stride,
           int64_t stride) {
  const Codec<T> codec(storage.element);
  alignas(64) std::array<typename Codec<T>::Code, kChunk + 8> codes;
  for (int64_t r = 0; r < tile.rows; ++r, offset += row_stride) {
    const T* row = tile.row(r);
    if (storage.dtype == NC_F32) {
      cast_row(row, 1, static_cast<float*>(storage.data) + offset, stride, tile.cols);
    } else if (storage.dtype == NC_F64) {
      cast_row(row, 1, static_cast<double*>(storage.data) + offset, stride, tile.cols);
    } else if (storage.dtype == NC_BF16) {
      convert_row(
          row, 1, static_cast<uint16_t*>(storage.data) + offset, stride, tile.cols, [](T x) {
            return static_cast<uint16_t>(formats::bit_cast<uint32_t>(static_cast<float>(x)) >> 16);
          });
    } else {
      for (int64_t c = 0; c < tile.cols; c += kChunk) {
        const int64_t count = std::min(kChunk, tile.cols - c);
        codec.encode(row + c, count, codes.data());
        std::fill_n(codes.data() + count, 8, 0);
        pack(codes.data(), count, storage, offset + c * stride, stride);
      }
    }
  }
}

#if HWY_TARGET == HWY_SCALAR
constexpr int64_t kSquareCols = 1;
constexpr int64_t kSquareRows = 1;
HWY_INLINE void transpose_block(const float* from, int64_t /*from_stride*/, float* to,
                                int64_t /*to_stride*/) {
  *to = *from;
}
#else
// Four columns at a time. Loads put each group of four rows into its own 128 bits, so that the
// shuffles never cross between them.
using BlockTag = hn::CappedTag<float, 8>;
constexpr int64_t kSquareCols = 4;
constexpr int64_t kSquareRows = HWY_MIN(kLanes<float>, 8);

HWY_INLINE void transpose_block(const float* from, int64_t from_stride, float* to,
                                int64_t to_stride) {
  const BlockTag d;
  const hn::Repartition<uint64_t, BlockTag> pairs;
  const auto row = [&](int64_t r) HWY_ATTR NC_INLINE_LAMBDA {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    const hn::Half<BlockTag> half;
    return hn::Combine(d, hn::LoadU(half, from + (r + 4) * from_stride),
                       hn::LoadU(half, from + r * from_stride));
#else
    return hn::LoadU(d, from + r * from_stride);
#endif
  };
  const auto r0 = row(0);
  const auto r1 = row(1);
  const auto r2 = row(2);
  const auto r3 = row(3);
  const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(d, r0, r1));
  const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(d, r2, r3));
  const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(d, r0, r1));
  const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(d, r2, r3));
  hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, low01, low23)), d, to);
  hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, low01, low23)), d, to + to_stride);
  hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, high01, high23)), d, to + 2 * to_stride);
  hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, high01, high23)), d, to + 3 * to_stride);
}
#endif

template <class T>
void transpose(Tile<const T> tile, T* target, int64_t target_stride) {
  int64_t r = 0;
  if constexpr (sizeof(T) == 4) {
    for (; r + kSquareRows <= tile.rows; r += kSquareRows) {
      int64_t c = 0;
      for (; c + kSquareCols <= tile.cols; c += kSquareCols) {
        transpose_block(tile.row(r) + c, tile.stride, target + c * target_stride + r,
                        target_stride);
      }
      for (; c < tile.cols; ++c) {
        cast_row(tile.row(r) + c, tile.stride, target + c * target_stride + r, 1, kSquareRows);
      }
    }
  }
  for (; r < tile.rows; ++r) cast_row(tile.row(r), 1, target + r, target_stride, tile.cols);
}

template <class T>
constexpr MoveKernels<T> kMoves = {load<T>, store<T>, transpose<T>};

}  // namespace

const MoveKernels<float>* float_moves() { return &kMoves<float>; }
const MoveKernels<double>* double_moves() { return &kMoves<double>; }

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace narrowcast::cpu {

HWY_EXPORT(float_moves);
HWY_EXPORT(double_moves);

template <>
const MoveKernels<float>& move_kernels() {
  return *HWY_DYNAMIC_DISPATCH(float_moves)();
}

template <>
const MoveKernels<double>& move_kernels() {
  return *HWY_DYNAMIC_DISPATCH(double_moves)();
}

}  // namespace narrowcast::cpu
#endif
