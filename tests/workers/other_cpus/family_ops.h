// The ops of mixtures, latent attention, recurrent layers and several residual streams.
#pragma once

#include <cstring>

#include "inputs.h"

namespace truedraft {
namespace {

// Every code, under scales that keep the products finite.
std::vector<uint8_t> fp8_blocks(int count) {
  constexpr int kBlockBytes = 16 + kBlockDepth * kPanelColumns;
  std::vector<uint8_t> bytes(count * kBlockBytes);
  for (uint8_t& byte : bytes) byte = random_bits();
  for (uint8_t* block = bytes.data(); count-- > 0; block += kBlockBytes) {
    const struct {
      float low, high;
      int32_t split;
    } scales{random_float(-8), random_float(-8), int32_t(random_bits() % 40)};
    std::memcpy(block, &scales, sizeof scales);
  }
  return bytes;
}

void mix_experts(Format format, bool in_integers, int rows, Glu glu = Glu::swiglu) {
  constexpr int kExperts = 20, kChosen = 3, kPanels = 4, kBlocks = 5, kColumns = 59;
  const int pairs = rows * kChosen;
  Matrix logits{rows, kExperts}, x{rows, kBlocks * kBlockDepth}, placed{pairs, kColumns},
      out{rows, kColumns};
  std::vector<int32_t> experts(pairs), places(pairs), sources(pairs), starts(kExperts + 1);
  std::vector<float> weights(pairs), staging(pairs * kBlocks * kBlockDepth);
  const Routes routes{kChosen,        experts.data(), weights.data(), places.data(),
                      sources.data(), starts.data(),  &placed.count};
  const auto bias = random_floats(kExperts, -1);
  run(under_test.route, {logits.rows(), Scoring(rows % 3), bias.data(), 4, 2, nullptr, 0, nullptr,
                         true, 1.5f, routes});
  auto blocks = is_coded(format) ? random_codes(format, kExperts * kPanels, kBlocks)
                                 : fp8_blocks(kExperts * kPanels * kBlocks);
  const Packed packed{bytes_of(blocks), format, kExperts * kPanels, kBlocks};
  const auto biases = random_floats(kExperts * kPanels * kPanelColumns);
  run(in_integers ? under_test.quantized_matmul : under_test.matmul,
      {x.rows(), packed, biases.data(), Epilogue::swiglu, false, bytes_of(staging), placed.rows(),
       2.f, glu, kExperts, starts.data(), sources.data()});
  run(under_test.mix_experts, {placed.rows(), routes, Epilogue::add, out.rows()});
  print_hash(std::string("experts/") + name_of(format) + (in_integers ? "/integers/" : "/") +
                 std::to_string(rows) + "/" + std::to_string(int(glu)),
             out.values);
}

struct CachedRows {
  const Sequence& sequence;
  Format format;
  int width;
  int every = 1;
  std::vector<float> pool = std::vector<float>(Sequence::kPages * kPageTokens * (width + 32));

  RowPages pages() { return {bytes_of(pool), format, width, every, sequence.pages.data(), 0}; }
};

void attend_to_latents(Format format) {
  constexpr int kRows = Sequence::kRows, kWidth = 42, kHeads = 37, kChosen = 66;
  const Sequence sequence;
  const Layout layout = sequence.layout();
  const std::string suffix = std::string("/") + name_of(format);
  CachedRows tokens{sequence, Format::f32, 4 * kWidth}, recent{sequence, format, kWidth};
  CachedRows in_place{sequence, format, kWidth, 4}, displaced{sequence, format, kWidth};
  Matrix projected{kRows, 4 * kWidth}, entry{kRows, kWidth}, key{kRows, kWidth}, angles{kRows, 18};
  const auto bias = random_floats(4 * 2 * kWidth);
  run(under_test.store_rows, {projected.rows(), layout, tokens.pages()});
  run(under_test.compress, {tokens.pages(), layout, 4, true, bias.data(), entry.rows()});
  run(under_test.rotate_pairs, {entry.rows(), kWidth, 24, angles.rows(), true});
  print_hash("compress" + suffix, entry.values);
  run(under_test.store_rows, {entry.rows(), layout, in_place.pages()});
  run(under_test.store_rows, {entry.rows(), layout, displaced.pages()});
  run(under_test.store_rows, {key.rows(), layout, recent.pages()});

  const Entries entries{in_place.pages(), displaced.pages()};
  Matrix q{kRows, kHeads * kWidth}, weights{kRows, kHeads}, out{kRows, kHeads * 29};
  std::vector<float> scores(3 * kRows);
  std::vector<int32_t> indices(kRows * kChosen);
  const Selection selection{indices.data(), kChosen};
  run(under_test.select_entries,
      {q.rows(), weights.rows(), layout, entries, scores.data(), kRows, selection});
  const auto sinks = random_floats(kHeads);
  run(under_test.latent_attention, {q.rows(),
                                    kHeads,
                                    layout,
                                    entries,
                                    selection,
                                    recent.pages(),
                                    {.behind = 70},
                                    sinks.data(),
                                    0.3f,
                                    out.rows()});
  run(under_test.gate,
      {out.rows(), weights.rows(), Activation::sigmoid, Epilogue::store, out.rows()});
  print_hash("latent_attention" + suffix, out.values);
}

void recur() {
  constexpr int kRows = Sequence::kRows, kHeads = 4, kKeyDim = 10, kValueDim = 43, kTaps = 4;
  constexpr int kValues = kHeads * kValueDim, kStateFloats = kHeads * 64 * kKeyDim;
  const Sequence sequence;
  std::vector<int32_t> source(kRows, 0), keep(kRows, -1), snapshot(kRows, -1);
  keep[kRows - 3] = 1, snapshot[1] = 2;
  auto history = random_floats(3 * (kTaps - 1) * kValues),
       matrices = random_floats(3 * kStateFloats);
  auto states = [&](std::vector<float>& pool) {
    return States{pool.data(), int64_t(pool.size() / 3), source.data(), keep.data(),
                  snapshot.data()};
  };
  Matrix x{kRows, kValues}, v = x, out = x, q{kRows, 2 * kKeyDim}, a{kRows, kHeads},
                            b{kRows, kHeads};
  Matrix k{kRows, 2 * kKeyDim, random_floats(kRows * 2 * kKeyDim, -1)};
  const auto filters = random_floats(kTaps * kValues), rates = random_floats(2 * kHeads);
  run(under_test.convolve_history,
      {x.rows(), filters.data(), kTaps, sequence.layout(), states(history), v.rows()});
  run(under_test.delta_rule,
      {q.rows(), k.rows(), v.rows(), a.rows(), b.rows(), rates.data(), rates.data() + kHeads,
       kKeyDim, 2, 0, sequence.layout(), states(matrices), out.rows()});
  run(under_test.gate, {out.rows(), x.rows(), Activation::silu, Epilogue::add, out.rows()});
  print_hash("delta_rule/history", history);
  print_hash("delta_rule/matrices", matrices);
  print_hash("delta_rule/out", out.values);
}

void activate() {
  for (Activation activation : {Activation::gelu, Activation::gelu_tanh, Activation::signed_sqrt}) {
    Matrix x{5, 101};
    run(under_test.activate, {x.rows(), activation, Epilogue::add, x.rows()});
    print_hash("activate/" + std::to_string(int(activation)), x.values);
  }
}

void blend_streams() {
  Matrix weights{5, 24}, x{5, 4 * 37}, update{5, 37};
  const auto scales = random_floats(3), base = random_floats(24);
  run(under_test.stream_weights, {weights.rows(), scales.data(), base.data(), 4, 20, 1e-6f});
  const Rows gains{weights.values.data() + 4, 24, 4, &weights.count},
      mix{weights.values.data() + 8, 24, 16, &weights.count};
  run(under_test.blend_streams, {x.rows(), 4, mix, update.rows(), gains, x.rows()});
  print_hash("blend_streams", x.values);
}

}  // namespace
}  // namespace truedraft
