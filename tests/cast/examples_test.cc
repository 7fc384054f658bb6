// Cases worked out on paper, among them the faults that users of similar tools report.
#include <cfloat>
#include <cmath>

#include "cast/engines.h"
#include "cast/oracle.h"

namespace narrowcast::testing {
namespace {

using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;

void expect_values(const char* format, const Floats& x, const Floats& wanted,
                   const CastOptions& options = {}, const std::vector<int64_t>& shape = {}) {
  SCOPED_TRACE(format);
  for_each_engine([&](const Engine& engine) {
    EXPECT_TRUE(same_bits(engine.quantized(view_of(x, shape), format, options), wanted, x));
  });
}

void expect_bytes(const char* format, const Tensor& x, const Bytes& codes, const Bytes& scales = {},
                  int axis = -1) {
  SCOPED_TRACE(format);
  for_each_engine([&](const Engine& engine) {
    const Encoded encoded = engine.encoded(x, format, {.axis = axis});
    EXPECT_TRUE(same_bits(bytes_of(encoded.codes()), codes));
    EXPECT_TRUE(same_bits(bytes_of(encoded.scales()), scales));
  });
}

std::vector<Format> scaled_formats() {
  std::vector<Format> formats = {"bfp(wl=8)",          "mxfp8(scale=rceil)",
                                 "mxfp4(scale=even)",  "mxfp8(scale=ceil)",
                                 "nvfp4(block=16x16)", "fp8(block=1x128,scale=pow2)"};
  for (const std::string_view name : Format::names()) {
    if (Format(name).description().levels > 0) formats.emplace_back(name);
  }
  return formats;
}

TEST(Example, TiesGoToEven) { expect_values("fp16", {1.00048828125F}, {1}); }

TEST(Example, EachRoundingTreatsTiesAndSignsAsItsNameSays) {
  const Floats x = {2.5, -2.5, 3.5, -3.5, 2.25, -2.25, 3.75};
  const auto expect = [&](Rounding rounding, const Floats& wanted) {
    expect_values("fixed(wl=8,fl=0)", x, wanted, {rounding});
  };
  expect(Rounding::nearest, {2, -2, 4, -4, 2, -2, 4});
  expect(Rounding::nearest_away, {3, -3, 4, -4, 2, -2, 4});
  expect(Rounding::nearest_up, {3, -2, 4, -3, 2, -2, 4});
  expect(Rounding::toward_zero, {2, -2, 3, -3, 2, -2, 3});
  expect(Rounding::up, {3, -2, 4, -3, 3, -2, 4});
  expect(Rounding::down, {2, -3, 3, -4, 2, -3, 3});
  expect(Rounding::odd, {3, -3, 3, -3, 3, -3, 3});
}

TEST(Example, Fp64IsRoundedOnce) {
  const std::vector<double> x = {1.0625 + 0x1p-40};
  for_each_engine([&](const Engine& engine) {
    EXPECT_EQ(engine.quantized(view_of(x), "e4m3fn")[0], 1.125F);
    EXPECT_EQ(engine.quantized(view_of(x), "mxfp8")[0], 1.125F);
  });
}

TEST(Example, OverflowFollowsItsOption) {
  expect_values("e4m3fn", {464, 465, -INFINITY}, {448, 448, -448});
  expect_values("e4m3fn(overflow=nan)", {464, 465, -INFINITY}, {448, NAN, NAN});
  expect_values("e5m2", {61439, 61440, -INFINITY}, {57344, INFINITY, -INFINITY});
  expect_values("e5m2(overflow=saturate)", {61440, -INFINITY}, {57344, -57344});
  expect_values("fixed(wl=8,fl=4)", {100, -100, NAN}, {7.9375, -8, NAN});
  expect_values("fixed(wl=8,fl=4,symmetric=true)", {100, -100}, {7.9375, -7.9375});
  expect_values("fixed(wl=8,fl=8,overflow=none)", {1e37F, -100.001F}, {1e37F, -100});
  expect_values("fixed(wl=26,fl=1)", {1e9}, {16777215});
}

TEST(Example, ZeroAndSubnormalOptions) {
  expect_values("e4m3fn", {-1e-9F, -0.0F}, {-0.0F, -0.0F});
  expect_values("e4m3fn(zero=unsigned)", {-1e-9F, -0.0F}, {0, 0});
  expect_values("fixed(wl=8,fl=4)", {-0.01F}, {0});
  expect_values("fixed(wl=8,fl=4,zero=signed)", {-0.01F}, {-0.0F});
  expect_values("e4m3fn(subnormals=false)", {0x1p-7F, 0x1.1p-7F, -0x1p-9F, 0x1.2p-6F},
                {0, 0x1p-6F, -0.0F, 0x1.2p-6F});
}

TEST(Example, NothingIsRoundedTwiceNearATie) {
  expect_values("float(e=4,m=3,specials=none)", {0x1.fffffep-11F}, {0}, {Rounding::nearest_away});
  expect_values("bfp(wl=4)", {1, 0x1.fffffep-4F}, {1, 0}, {Rounding::nearest_up});
  expect_values("fixed(wl=8,fl=0)", {0x1.000002p-1F}, {1});
  expect_values("fixed(wl=32,fl=16)", {0x1.000002p7F}, {0x1.000002p7F});
  expect_values("bfp(wl=8)", {1e38F, 1}, {75 * 0x1p120F, 0});
}

TEST(Example, TheScaleRuleDecidesWhetherTheLargestValueClips) {
  expect_values("mxfp8", {957, 1}, {896, 1});
  expect_values("mxfp8(scale=rceil)", {957, 1}, {960, 1});
  const Floats amax = {300, 449, 496};
  for (const auto& [format, scales] : {std::pair("mxfp8", Bytes{127, 127, 127}),
                                       {"mxfp8(scale=ceil)", {128, 128, 128}},
                                       {"mxfp8(scale=rceil)", {127, 128, 128}},
                                       {"mxfp8(scale=even)", {127, 127, 128}}}) {
    EXPECT_EQ(bytes_of(encode(view_of(amax, {3, 1}), format).scales()), scales) << format;
  }
}

TEST(Example, TheScaleComesFromTheBitsAndNotFromALogarithm) {
  uint16_t bf16 = 0x41ff;  // 31.875
  for_each_engine([&](const Engine& engine) {
    EXPECT_EQ(engine.quantized(Tensor::view(&bf16, DType::bf16, {1}), "mxfp8")[0], 28);
  });
  expect_values("mxfp8", {127.99999F}, {112});
}

TEST(Example, TheEndsOfE8m0) {
  const Encoded encoded("e8m0", {2}, 0, byte_tensor({0, 255}));
  EXPECT_TRUE(same_bits(kKernels.decoded(encoded), {0x1p-127F, NAN}));
  expect_values("e8m0", {0, -2, 1.5, 3}, {0x1p-127F, NAN, 2, 4});
}

TEST(Example, TheUnusedCodeOfASymmetricIntegerDecodesToItsValue) {
  const Encoded encoded("fixed(wl=8,fl=4,symmetric=true)", {2}, 0, byte_tensor({0x80, 0x81}));
  for_each_engine([&](const Engine& engine) {
    EXPECT_TRUE(same_bits(engine.decoded(encoded), {-8, -7.9375}));
  });
}

TEST(Example, ZerosStayZerosUnderAnyScale) {
  Floats x(64 * 160);
  for (const Format& format : scaled_formats()) {
    for (const Rounding rounding : kRoundings) {
      for (const float other : {0.0F, 3.0F}) {  // a tensor of zeros, then rows and blocks of them
        x.back() = other;
        SCOPED_TRACE(format.name() + " " + std::string(to_string(rounding)));
        const Tensor tensor = view_of(x, {64, 160});
        for (Floats y : {kKernels.quantized(tensor, format, {rounding}),
                         kKernels.decoded(encode(tensor, format, {rounding}))}) {
          y.pop_back();
          EXPECT_TRUE(same_bits(y, Floats(y.size())));
        }
      }
    }
  }
}

TEST(Example, NanOrInfTurnsItsOwnBlockToNan) {
  for (const float poison : {NAN, -NAN, INFINITY, -INFINITY}) {
    for (const char* format : {"mxfp8(block=2)", "mxfp8_e5m2(block=2)", "mxint8(block=2)",
                               "fp8(block=2)", "nvfp4(block=2)"}) {
      const Floats x = {1, poison, 0, 0};
      expect_values(format, x, {NAN, NAN, 0, 0});
      EXPECT_TRUE(same_bits(kKernels.decoded(encode(view_of(x), format)), {NAN, NAN, 0, 0}));
    }
    expect_values("fp8", {1, poison, 0}, {NAN, NAN, NAN});
    expect_values("nvfp4(block=2)", {1, poison, 6, -3}, {NAN, NAN, 6, -3});
  }
}

TEST(Example, Nvfp4KeepsASubnormalScale) {
  Floats x(32);
  x[0] = 2688;
  x[16] = 6 * 0x1p-9F;
  x[17] = 0x1p-9F;
  expect_values("nvfp4", x, x);
  EXPECT_EQ(bytes_of(encode(view_of(x), "nvfp4").scales()), (Bytes{0x7e, 0x01}));
}

TEST(Example, SizesNeedNotDivideByTheBlock) {
  Floats row(40, 0x1p-30F);
  std::fill_n(row.begin(), 32, 4096);
  expect_values("mxfp4", row, row);

  const Floats weights(896 * 712, 3.5);
  const Encoded encoded = encode(view_of(weights, {896, 712}), "fp8(block=128x128)");
  EXPECT_EQ(encoded.scales().count(), 7 * 6 * 4);
  EXPECT_TRUE(same_bits(kKernels.decoded(encoded), weights));
}

TEST(Example, BlocksFollowTheAxis) {
  const Floats x = {4, 0.25, 0.25, 0.125};
  expect_values("bfp(wl=3,block=2)", x, {4, 0, 0.25, 0.125}, {.axis = 1}, {2, 2});
  expect_values("bfp(wl=3,block=2)", x, {4, 0.25, 0, 0.125}, {.axis = 0}, {2, 2});
  expect_values("bfp(wl=3,block=allx1)", x, {4, 0.25, 0, 0.125}, {.axis = 1}, {2, 2});
  expect_values("bfp(wl=3)", x, {4, 0, 0, 0}, {}, {2, 2});
  // Only `all` reaches past the last two axes.
  expect_values("bfp(wl=3,block=2x2)", x, {4, 0, 0.25, 0.125}, {}, {2, 1, 2});
  expect_values("bfp(wl=3,block=allx2)", x, {4, 0, 0, 0}, {}, {2, 1, 2});
}

TEST(Example, AResultSaturatesAtWhatTheOutputTypeHolds) {
  const Floats x = {1e6, -1e6, INFINITY, 1 + 0x1p-20F, 1e-30F};
  const Floats large = {65504};
  for_each_engine([&](const Engine& engine) {
    std::vector<uint16_t> out(5);
    engine.quantize(view_of(x), "fp32", Tensor::view(out.data(), DType::fp16, {5}));
    EXPECT_EQ(out, (std::vector<uint16_t>{0x7bff, 0xfbff, 0x7c00, 0x3c00, 0}));
    // The nearest bf16, 65536, would lie outside fp16.
    engine.quantize(view_of(large), "fp16", Tensor::view(out.data(), DType::bf16, {1}));
    EXPECT_EQ(out[0], 0x477f);
  });
  expect_values("mxfp8(scale=rceil)", {FLT_MAX}, {FLT_MAX});
}

TEST(Packing, FourBitCodesFillTheLowNibbleFirst) {
  expect_bytes("e2m1", view_of(Floats{0, 0.5, 1, 1.5, 2, 3, 4, -6}), {0x10, 0x32, 0x54, 0xf6});
}

TEST(Packing, FourSixBitCodesFillThreeBytes) {
  // 000001, 011111, 101000 and 111111, from the low end.
  expect_bytes("e2m3", view_of(Floats{0.125, 7.5, -1, -7.5}), {0xc1, 0x87, 0xfe});
}

TEST(Packing, WideCodesAreLittleEndianAndIntegersTwosComplement) {
  expect_bytes("bf16", view_of(Floats{1, -2}), {0x80, 0x3f, 0x00, 0xc0});
  expect_bytes("fixed(wl=12,fl=0)", view_of(Floats{-2048, 0x123}), {0x00, 0x38, 0x12});
  expect_bytes("mxint8", view_of(Floats{4, -4, -7.99F}), {0x40, 0xc0, 0x81}, {129});
}

TEST(Packing, EachRowIsPaddedWithZeros) {
  const Floats x(6, -6);
  expect_bytes("e2m1", view_of(x, {2, 3}), {0xff, 0x0f, 0xff, 0x0f});
  expect_bytes("e2m3", view_of(x, {3, 2}), {0x3c, 0x0f, 0, 0x3c, 0x0f, 0, 0x3c, 0x0f, 0});
}

TEST(Packing, CodesAndScalesAreRowMajorWhateverTheBlockAxisOrStrides) {
  const Floats x = {4, 8, 2, 1, 16, 32};
  expect_bytes("mxfp4(block=2)", view_of(x, {3, 2}), {0x66, 0x14, 0x66}, {127, 128, 129, 130}, 0);
  expect_bytes("mxfp4(block=2)", view_of(x, {3, 2}).transposed(), {0x46, 0x06, 0x16, 0x06},
               {127, 129, 128, 130});
  expect_bytes("fp8", view_of(Floats{224, -112}), {0x7e, 0xf6}, {0, 0, 0, 0x3f});
}

TEST(Packing, TheShapesOfTheParts) {
  using Shape = std::vector<int64_t>;
  const Encoded::Shapes nvfp4 = Encoded::shapes("nvfp4", {5, 33}, -1);
  EXPECT_EQ(nvfp4.codes, (Shape{5, 17}));
  EXPECT_EQ(nvfp4.scales, (Shape{5, 3}));
  EXPECT_EQ(nvfp4.tensor_scale, (Shape{1}));
  const Encoded::Shapes mx = Encoded::shapes("mxfp6_e2m3", {2, 70, 5}, 1);
  EXPECT_EQ(mx.codes, (Shape{2, 70, 6}));
  EXPECT_EQ(mx.scales, (Shape{2, 3, 5}));
  EXPECT_FALSE(mx.tensor_scale);
  EXPECT_EQ(Encoded::shapes("fp8", {5, 33}, -1).scales, (Shape{1, 4}));
  EXPECT_FALSE(Encoded::shapes("e5m2", {5, 33}, -1).scales);
}

}  // namespace
}  // namespace narrowcast::testing
