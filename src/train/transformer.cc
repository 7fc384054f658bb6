#include "train/transformer.h"

#include <numeric>
#include <utility>

#include "ops/network.h"
#include "runtime/check.h"
#include "runtime/memory.h"

namespace narrowcast::train {
namespace {

// Columns of a tokens x channels matrix, as [sequences, length, heads, head width].
Tensor as_heads(const Tensor& x, const ModelConfig& config, BatchShape shape) {
  const int64_t depth = config.width / config.heads;
  return x.reshaped({shape.sequences, shape.length, x.size(1) / depth, depth});
}

ops::Qkv split_heads(const Tensor& qkv, const ModelConfig& config, BatchShape shape) {
  const Tensor all = as_heads(qkv, config, shape);
  const auto part = [&](int64_t i) {
    return all.slice(2, i * config.heads, (i + 1) * config.heads);
  };
  return {part(0), part(1), part(2)};
}

}  // namespace

Transformer::Buffers::Buffers(const ModelConfig& config, BatchShape shape,
                              const Allocate& allocate) {
  const auto per_token = [&](int64_t count) {
    return allocate({shape.tokens(), count}, DType::fp32);
  };
  const auto normed = [&] { return Normed{per_token(config.width), per_token(2)}; };
  inputs = allocate({shape.sequences, shape.length}, DType::int32);
  targets = allocate({shape.tokens()}, DType::int32);
  residuals.push_back(per_token(config.width));
  for (int64_t block = 0; block < config.layers; ++block) {
    blocks.push_back(
        {.attention_input = normed(),
         .qkv = per_token(3 * config.width),
         .attended = per_token(config.width),
         .log_sums = allocate({shape.sequences, config.heads, shape.length}, DType::fp32),
         .middle = per_token(config.width),
         .mlp_input = normed(),
         .hidden = per_token(config.hidden_width()),
         .activated = per_token(config.hidden_width())});
    residuals.push_back(per_token(config.width));
  }
  head_input = normed();
  logits = per_token(config.vocabulary);
  losses = allocate({shape.tokens()}, DType::fp32);
  dresidual = per_token(config.width);
  dnarrow = per_token(config.width);
  dqkv = per_token(3 * config.width);
  dhidden = per_token(config.hidden_width());
}

Transformer::Transformer(const ModelConfig& config, BatchShape shape, Recipe recipe, uint64_t seed,
                         Stream stream)
    : config_(config),
      shape_(shape),
      recipe_(std::move(recipe)),
      seed_(seed),
      stream_(std::move(stream)),
      at_(config, shape,
          [&](Sizes sizes, DType dtype) { return Tensor::empty(sizes, dtype, stream_); }) {
  if (config.heads < 1 || config.width < 1 || config.width % config.heads != 0) {
    runtime::refuse("the model's width is {}; it must be a positive multiple of its {} heads",
                    config.width, config.heads);
  }
}

double Transformer::bytes(const ModelConfig& config, BatchShape shape) {
  // Starts with the two operands that a Hadamard transform may copy.
  double count = static_cast<double>(shape.tokens() + config.width) *
                 static_cast<double>(config.width + config.hidden_width());
  const Buffers counted(config, shape, [&](Sizes sizes, DType /*dtype*/) {
    count += std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies<double>());
    return Tensor();
  });
  return count * sizeof(float);
}

std::vector<float> Transformer::losses(const Parameters& weights, const Batch& batch,
                                       uint64_t pass) {
  forward(weights, batch, pass);
  ops::cross_entropy(at_.logits, at_.targets, at_.losses, {}, 1, stream_);
  return read_losses();
}

std::vector<float> Transformer::losses_and_gradients(const Parameters& weights, const Batch& batch,
                                                     uint64_t pass, const Parameters& gradients) {
  forward(weights, batch, pass);
  const Tensor& dlogits = at_.logits;
  ops::cross_entropy(at_.logits, at_.targets, at_.losses, dlogits,
                     1 / static_cast<float>(shape_.tokens()), stream_);
  const Tensor& flat = gradients.flat();
  runtime::fill_bytes(flat.slice(0, gradients.matrix_count(), flat.count()), 0, stream_);
  head().input_gradient(dlogits, weights.tokens(), at_.dnarrow);
  head().weight_gradient(dlogits, at_.head_input.values, gradients.tokens());
  runtime::fill_bytes(at_.dresidual, 0, stream_);
  normalize_backward(at_.residuals.back(), weights.final_norm(), at_.head_input,
                     gradients.final_norm());
  for (int64_t block = config_.layers; block-- > 0;) {
    block_backward(block, weights.block(block), gradients.block(block));
  }
  runtime::fill_bytes(gradients.positions(), 0, stream_);
  ops::embed_backward(at_.inputs, at_.dresidual, gradients.tokens(), gradients.positions(),
                      stream_);
  return read_losses();
}

void Transformer::forward(const Parameters& weights, const Batch& batch, uint64_t pass) {
  if (std::ssize(batch.inputs) != shape_.tokens() || batch.targets.size() != batch.inputs.size()) {
    runtime::refuse("the batch has {} inputs and {} targets; it must have {} of each",
                    batch.inputs.size(), batch.targets.size(), shape_.tokens());
  }
  pass_ = pass;
  at_.inputs.copy_from_host(batch.inputs.data(), stream_);
  at_.targets.copy_from_host(batch.targets.data(), stream_);
  ops::embed(at_.inputs, weights.tokens(), weights.positions(), at_.residuals.front(), stream_);
  for (int64_t block = 0; block < config_.layers; ++block) {
    block_forward(block, weights.block(block));
  }
  normalize(at_.residuals.back(), weights.final_norm(), at_.head_input);
  head().forward(at_.head_input.values, weights.tokens(), {}, at_.logits);
}

void Transformer::block_forward(int64_t block, const BlockParameters& w) {
  const BlockActivations& a = at_.blocks[block];
  const Tensor& x = at_.residuals[block];

  normalize(x, w.attention_norm, a.attention_input);
  linear(block, kQkv).forward(a.attention_input.values, w.qkv.weight, w.qkv.bias, a.qkv);
  ops::attention(split_heads(a.qkv, config_, shape_), as_heads(a.attended, config_, shape_),
                 a.log_sums, stream_);
  linear(block, kAttentionOut)
      .forward(a.attended, w.attention_out.weight, w.attention_out.bias, a.middle, x);

  normalize(a.middle, w.mlp_norm, a.mlp_input);
  linear(block, kMlpIn).forward(a.mlp_input.values, w.mlp_in.weight, w.mlp_in.bias, a.hidden);
  ops::gelu(a.hidden, a.activated, stream_);
  linear(block, kMlpOut)
      .forward(a.activated, w.mlp_out.weight, w.mlp_out.bias, at_.residuals[block + 1], a.middle);
}

// Turns dresidual from the gradient of the block's output into that of its input.
void Transformer::block_backward(int64_t block, const BlockParameters& w,
                                 const BlockParameters& dw) {
  const BlockActivations& a = at_.blocks[block];

  linear_backward(linear(block, kMlpOut), at_.dresidual, a.activated, w.mlp_out, dw.mlp_out,
                  at_.dhidden);
  ops::gelu_backward(at_.dhidden, a.hidden, at_.dhidden, stream_);
  linear_backward(linear(block, kMlpIn), at_.dhidden, a.mlp_input.values, w.mlp_in, dw.mlp_in,
                  at_.dnarrow);
  normalize_backward(a.middle, w.mlp_norm, a.mlp_input, dw.mlp_norm);

  linear_backward(linear(block, kAttentionOut), at_.dresidual, a.attended, w.attention_out,
                  dw.attention_out, at_.dnarrow);
  ops::attention_backward(as_heads(at_.dnarrow, config_, shape_),
                          split_heads(a.qkv, config_, shape_),
                          as_heads(a.attended, config_, shape_), a.log_sums,
                          split_heads(at_.dqkv, config_, shape_), stream_);
  linear_backward(linear(block, kQkv), at_.dqkv, a.attention_input.values, w.qkv, dw.qkv,
                  at_.dnarrow);
  normalize_backward(at_.residuals[block], w.attention_norm, a.attention_input, dw.attention_norm);
}

void Transformer::normalize(const Tensor& x, const Affine& w, const Normed& out) const {
  ops::layer_norm(x, w.weight, w.bias, out.values, out.moments, config_.norm_epsilon, stream_);
}

// Takes the gradient of `out` from dnarrow, and adds that of x to dresidual.
void Transformer::normalize_backward(const Tensor& x, const Affine& w, const Normed& out,
                                     const Affine& dw) const {
  ops::layer_norm_backward(at_.dnarrow, x, w.weight, out.moments, at_.dresidual, dw.weight, dw.bias,
                           stream_);
}

void Transformer::linear_backward(const Linear& layer, const Tensor& dy, const Tensor& x,
                                  const Affine& w, const Affine& dw, const Tensor& dx) const {
  ops::column_sum(dy, dw.bias, stream_);
  layer.weight_gradient(dy, x, dw.weight);
  layer.input_gradient(dy, w.weight, dx);
}

Linear Transformer::linear(int64_t block, Layer layer) const {
  return {recipe_, seed_, (pass_ * config_.layers + block) * kLayersPerBlock + layer, stream_};
}

Linear Transformer::head() const { return {head_recipe_, 0, 0, stream_}; }

std::vector<float> Transformer::read_losses() const {
  std::vector<float> result(shape_.tokens());
  at_.losses.copy_to_host(result.data(), stream_);
  return result;
}

}  // namespace narrowcast::train
