#include "train/parameters.h"

#include <algorithm>
#include <cmath>

#include "train/random.h"

namespace narrowcast::train {
namespace {

constexpr double kInitialDeviation = 0.02;

}  // namespace

// Calls `visit(view, name, kind, shape)` for each parameter.
template <class Visit>
void Parameters::for_each(const ModelConfig& config, const Visit& visit) {
  const int64_t width = config.width;
  const auto norm = [&](Affine& affine, const std::string& name) {
    visit(affine.weight, name + ".weight", Kind::gain, Sizes{width});
    visit(affine.bias, name + ".bias", Kind::bias, Sizes{width});
  };
  const auto linear = [&](Affine& affine, const std::string& name, Kind kind, Sizes shape) {
    visit(affine.weight, name + ".weight", kind, shape);
    visit(affine.bias, name + ".bias", Kind::bias, Sizes{shape[0]});
  };
  visit(tokens_, "wte.weight", Kind::matrix, Sizes{config.vocabulary, width});
  visit(positions_, "wpe.weight", Kind::matrix, Sizes{config.positions, width});
  blocks_.resize(config.layers);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    BlockParameters& b = blocks_[layer];
    const std::string at = "h." + std::to_string(layer);
    norm(b.attention_norm, at + ".ln_1");
    linear(b.qkv, at + ".attn.c_attn", Kind::matrix, {3 * width, width});
    linear(b.attention_out, at + ".attn.c_proj", Kind::residual_matrix, {width, width});
    norm(b.mlp_norm, at + ".ln_2");
    linear(b.mlp_in, at + ".mlp.c_fc", Kind::matrix, {config.hidden_width(), width});
    linear(b.mlp_out, at + ".mlp.c_proj", Kind::residual_matrix, {width, config.hidden_width()});
  }
  norm(final_norm_, "ln_f");
}

double Parameters::count(const ModelConfig& config) {
  double total = 0;
  Parameters().for_each(config, [&](Tensor&, const std::string&, Kind, Sizes shape) {
    total +=
        static_cast<double>(shape[0]) * (shape.size() == 2 ? static_cast<double>(shape[1]) : 1);
  });
  return total;
}

Parameters::Parameters(const ModelConfig& config, const Stream& stream)
    : flat_(Tensor::zeros({static_cast<int64_t>(count(config))}, DType::fp32, stream)) {
  int64_t next = 0;
  const auto place = [&](size_t rank) {
    for_each(config, [&](Tensor& view, const std::string& name, Kind kind, Sizes shape) {
      if (shape.size() != rank) return;
      const int64_t size = shape[0] * (rank == 2 ? shape[1] : 1);
      view = flat_.slice(0, next, next + size).reshaped(shape);
      named_.push_back({name, kind, view});
      next += size;
    });
  };
  place(2);
  matrix_count_ = next;
  place(1);
}

void Parameters::randomize(uint64_t seed, const Stream& stream) const {
  std::vector<float> values;
  for (size_t index = 0; index < named_.size(); ++index) {
    const Named& parameter = named_[index];
    values.assign(parameter.values.count(), parameter.kind == Kind::gain ? 1.0F : 0.0F);
    if (parameter.values.rank() == 2) {
      // Each block adds to the residual stream twice; this keeps the sum's size free of the depth.
      const size_t terms = parameter.kind == Kind::residual_matrix ? 2 * blocks_.size() : 1;
      Random(seed, Use::weights, index).fill_normal(values, kInitialDeviation / std::sqrt(terms));
    }
    parameter.values.copy_from_host(values.data(), stream);
  }
}

}  // namespace narrowcast::train
