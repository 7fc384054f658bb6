// The kernels equal the scalar specification, bit for bit, on random formats and layouts.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "cast/engines.h"
#include "cast/oracle.h"
#include "formats/storage.h"
#include "support/random_format.h"

namespace narrowcast::testing {
namespace {

using Shape = std::vector<int64_t>;

constexpr uint8_t kGuard = 0xa5;
constexpr int64_t kMargin = 64;  // elements

// A tensor amid guard bytes.
struct Strided {
  DType dtype;
  Shape shape;
  Shape strides;
  int64_t origin = kMargin;
  std::vector<uint8_t> memory;

  Strided(Random& random, DType type, const Shape& sizes, bool may_broadcast)
      : dtype(type), shape(sizes), strides(sizes.size()) {
    const bool is_plain = random.one_in(3);
    std::vector<size_t> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    for (size_t i = 1; i < order.size() && !is_plain; ++i) {
      if (random.one_in(2)) std::swap(order[i], order[random.bits() % i]);
    }
    int64_t span = 1;
    for (const size_t axis : order) {
      if (!is_plain && may_broadcast && random.one_in(10)) continue;
      if (!is_plain && random.one_in(5)) span += random.between(1, 3);
      strides[axis] = span;
      if (!is_plain && random.one_in(6)) {
        origin += span * (shape[axis] - 1);
        strides[axis] = -span;
      }
      span *= shape[axis];
    }
    origin += random.between(0, 15);
    memory.assign((span + 3 * kMargin) * width(), kGuard);
  }

  int width() const { return formats::bytes_of(static_cast<int>(dtype)); }
  Tensor tensor() { return Tensor::view(&memory[origin * width()], dtype, shape, strides); }
};

// Fills the gaps too, where a kernel that strays would find them.
void fill(Random& random, Strided& x, const Format& format, bool may_hold_nan) {
  const int dtype = static_cast<int>(x.dtype);
  const formats::Grid type = formats::grid_of(formats::element_of(dtype));
  const formats::Grid element = formats::grid_of(format.description().element);
  const int lowest = std::ilogb(element.smallest);
  const int highest = std::ilogb(std::clamp(element.highest, element.smallest, 0x1p1000));
  const int centre = random.one_of({highest, (lowest + highest) / 2, lowest + 2, 0,
                                    std::ilogb(type.smallest) + random.between(0, 40),
                                    std::ilogb(type.highest), random.between(-160, 130)});
  const int spread = random.one_of({1, 6, 30, 300});
  const int special_odds = random.one_of({8, 200, 1 << 30, 1 << 30});
  const int zero_odds = random.one_of({2, 50, 1 << 30});
  const int precision = random.one_of({2, 5, 12, 53});  // few bits make ties common
  for (int64_t i = 0; i < std::ssize(x.memory) / x.width(); ++i) {
    double value = std::ldexp(std::round(std::ldexp(random.real(), precision)), -precision);
    value = std::ldexp(value, centre + 2 - random.between(0, spread));
    value = std::clamp(value, type.lowest, type.highest);
    if (random.one_in(zero_odds)) value *= 0;
    if (random.one_in(special_odds)) {
      value =
          random.one_of<double>({HUGE_VAL, may_hold_nan ? NAN : 0, type.highest, type.smallest});
      if (random.one_in(2)) value = -value;
    }
    formats::store_wide(x.memory.data(), dtype, i,
                        formats::round_to(type, value, NC_ROUND_NEAREST));
  }
}

Shape random_shape(Random& random, int64_t most) {
  Shape shape(random.one_of({1, 2, 2, 2, 3, 3, 4, random.between(5, 8)}));
  for (int64_t& size : shape) {
    size = random.one_of({1, random.between(2, 9), random.between(10, 70), random.between(10, 70),
                          1 << random.between(4, 8), random.between(100, 600),
                          random.between(2000, 9000)});
    size = std::min(size, most);
    most /= size;
  }
  for (size_t i = 1; i < shape.size(); ++i) std::swap(shape[i], shape[random.bits() % (i + 1)]);
  return shape;
}

DType random_dtype(Random& random) {
  return random.one_of({DType::fp32, DType::fp32, DType::fp64, DType::bf16, DType::fp16});
}

struct Case {
  Format format;
  Strided x;
  Strided out;
  CastOptions options;

  Case(Random& random, int64_t most, bool encodes)
      : format(random_format(random)), x(random, DType::fp32, {1}, true), out(x) {
    const Shape shape = random_shape(random, most);
    x = Strided(random, random_dtype(random), shape, true);
    out = Strided(random, random.one_in(2) ? x.dtype : random_dtype(random), shape, false);
    const auto rank = static_cast<int>(shape.size());
    options = {
        random.one_in(4) ? Rounding::stochastic : kRoundings[random.between(0, 6)],
        random.between(-rank, rank - 1),
        {random.bits(), random.bits(),
         random.one_of<uint64_t>({0, random.bits(), (uint64_t{8} << 32) - 99, ~uint64_t{40}})}};
    const nc_format& description = format.description();
    fill(random, x, format,
         !encodes || description.levels > 0 || formats::has_nan_code(description.element));
  }

  bool can_encode() const {
    const nc_element& element = format.description().element;
    return element.bits <= 32 && element.overflow != NC_OVERFLOW_NONE;
  }

  std::string text() const {
    using ::testing::PrintToString;
    std::ostringstream text;
    text << format.name() << ", " << to_string(options.rounding) << ", axis " << options.axis
         << " of " << PrintToString(x.shape) << ", from " << to_string(x.dtype) << " "
         << PrintToString(x.strides) << " to " << to_string(out.dtype) << " "
         << PrintToString(out.strides);
    return text.str();
  }
};

// The whole buffer, guards included, as numbers where the type has them.
::testing::AssertionResult same_memory(const Strided& got, const Strided& wanted) {
  if (got.memory == wanted.memory) return ::testing::AssertionSuccess();
  const int64_t i =
      (std::ranges::mismatch(got.memory, wanted.memory).in1 - got.memory.begin()) / got.width();
  const auto at = [&](const Strided& tensor) {
    return formats::load_wide(tensor.memory.data(), static_cast<int>(tensor.dtype), i);
  };
  std::ostringstream text;
  text << std::hexfloat << "offset " << i - got.origin << " holds " << at(got) << ", not "
       << at(wanted);
  return ::testing::AssertionFailure() << text.str();
}

// Codes and scales amid guard bytes.
struct GuardedEncoded {
  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
  std::vector<float> tensor_scale = {0};
  Encoded encoded;

  explicit GuardedEncoded(const Case& c) : encoded(join(c)) {}

 private:
  Encoded join(const Case& c) {
    const auto place = [](std::vector<uint8_t>& memory, const Shape& shape) {
      const auto count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
      memory.assign(count + 2 * kMargin, kGuard);
      return Tensor::view(&memory[kMargin - 1], DType::uint8, shape);
    };
    const Encoded::Shapes shapes = Encoded::shapes(c.format, c.x.shape, c.options.axis);
    return {c.format,
            c.x.shape,
            c.options.axis,
            place(codes, shapes.codes),
            shapes.scales ? place(scales, *shapes.scales) : Tensor(),
            shapes.tensor_scale ? view_of(tensor_scale) : Tensor()};
  }
};

void check_quantize(Case& c) {
  Strided wanted = c.out;
  kReference.quantize(c.x.tensor(), c.format, wanted.tensor(), c.options);
  const Strided input = c.x;
  for_each_vector_target([&] {
    Strided got = c.out;
    quantize(c.x.tensor(), c.format, got.tensor(), c.options);
    EXPECT_TRUE(same_memory(got, wanted));
  });
  EXPECT_TRUE(same_memory(c.x, input));
}

void check_encode_and_decode(Case& c) {
  if (!c.can_encode()) return;
  GuardedEncoded wanted(c);
  kReference.encode(c.x.tensor(), wanted.encoded, c.options);
  Strided values = c.out;
  const nc_element& element = c.format.description().element;
  if (element.kind == NC_INTEGER && !formats::has_flag(element, NC_NO_NEGATIVE_ZERO)) {
    kReference.decode(wanted.encoded, values.tensor());  // integer codes cannot keep a -0
  } else {
    kReference.quantize(c.x.tensor(), c.format, values.tensor(), c.options);
  }
  for_each_engine([&](const Engine& engine) {
    GuardedEncoded got(c);
    engine.encode(c.x.tensor(), got.encoded, c.options);
    EXPECT_TRUE(same_bits(got.codes, wanted.codes));
    EXPECT_TRUE(same_bits(got.scales, wanted.scales));
    EXPECT_TRUE(same_bits(got.tensor_scale, wanted.tensor_scale));
    Strided decoded = c.out;
    engine.decode(wanted.encoded, decoded.tensor());
    EXPECT_TRUE(same_memory(decoded, values)) << "decode differs from quantize";
  });
}

// Stops at the first case that fails, so that its report can be read.
void for_each_case(int count, int64_t most, bool encodes,
                   const std::function<void(Random&, Case&)>& body) {
  const std::string name = ::testing::UnitTest::GetInstance()->current_test_info()->name();
  for (int i = 0; i < count && !::testing::Test::HasFailure(); ++i) {
    Random random(std::accumulate(name.begin(), name.end(), 0) * uint64_t{100000} + i);
    Case c(random, random.one_in(4) ? most : most / 10, encodes);
    const int threads = most > 50000 ? random.between(2, 5) : 1;
    const ScopedThreads scope(threads);
    SCOPED_TRACE("case " + std::to_string(i) + " on " + std::to_string(threads) +
                 " threads: " + c.text());
    body(random, c);
  }
}

TEST(Property, QuantizeEqualsTheReference) {
  for_each_case(2500, 8000, false, [](Random&, Case& c) { check_quantize(c); });
}

TEST(Property, EncodeEqualsTheReferenceAndDecodesToQuantize) {
  for_each_case(1500, 8000, true, [](Random&, Case& c) { check_encode_and_decode(c); });
}

TEST(Property, ThreadsChangeNoBit) {
  for_each_case(24, 1 << 20, true, [](Random& random, Case& c) {
    const Shape shape = random.one_of<Shape>({{70001}, {261, 300}, {3, 130, 180}, {9000, 9}});
    c.options.axis = random.between(0, static_cast<int>(shape.size()) - 1);
    c.x = Strided(random, c.x.dtype, shape, true);
    c.out = Strided(random, c.out.dtype, shape, false);
    fill(random, c.x, c.format, false);
    SCOPED_TRACE(c.text());
    check_quantize(c);
    check_encode_and_decode(c);
  });
}

TEST(Property, QuantizeWorksInPlace) {
  for_each_case(500, 8000, false, [](Random& random, Case& c) {
    fill(random, c.out, c.format, true);
    Strided wanted = c.out;
    kReference.quantize(c.out.tensor(), c.format, wanted.tensor(), c.options);
    for_each_vector_target([&] {
      Strided got = c.out;
      quantize(got.tensor(), c.format, got.tensor(), c.options);
      EXPECT_TRUE(same_memory(got, wanted));
    });
  });
}

// Stored files may hold codes and scales that `encode` never writes.
TEST(Property, AnyBytesDecodeAsTheReferenceDoes) {
  for_each_case(1000, 8000, true, [](Random& random, Case& c) {
    if (!c.can_encode()) return;
    GuardedEncoded parts(c);
    for (uint8_t& byte : parts.codes) byte = static_cast<uint8_t>(random.bits());
    for (uint8_t& byte : parts.scales) byte = static_cast<uint8_t>(random.bits());
    parts.tensor_scale[0] = std::bit_cast<float>(static_cast<uint32_t>(random.bits()));
    Strided wanted = c.out;
    kReference.decode(parts.encoded, wanted.tensor());
    for_each_vector_target([&] {
      Strided got = c.out;
      decode(parts.encoded, got.tensor());
      EXPECT_TRUE(same_memory(got, wanted));
    });
  });
}

TEST(Property, ATransposedViewDecodesToTheTranspose) {
  for_each_case(500, 8000, true, [](Random&, Case& c) {
    const auto rank = static_cast<int>(c.x.shape.size());
    const bool tiles_lie_elsewhere =
        (c.options.axis + rank) % rank < rank - 2 && c.format.description().scales[0].across > 1;
    if (!c.can_encode() || rank < 2 || tiles_lie_elsewhere) return;
    const Encoded encoded = encode(c.x.tensor(), c.format, c.options);
    Strided wanted = c.out;
    kReference.decode(encoded, wanted.tensor());
    for_each_engine([&](const Engine& engine) {
      Strided got = c.out;
      engine.decode(encoded.transposed(), got.tensor().transposed());
      EXPECT_TRUE(same_memory(got, wanted));
    });
  });
}

}  // namespace
}  // namespace narrowcast::testing
