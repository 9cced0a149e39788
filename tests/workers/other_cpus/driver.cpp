// Runs the ops of one kernel set on inputs from an integer generator, and prints a hash of each
// result. It needs no Python, so it can be built for another CPU and run under an emulator.
#include "family_ops.h"
#include "inputs.h"
#include "kernels/logits_processor.h"

namespace truedraft {
namespace {

// The codes are held as floats only so that they can be hashed.
std::vector<float> quantize(Weights& source, Format format) {
  const int column_bytes = 2 + (format == Format::int8 ? kBlockDepth : kBlockDepth / 2);
  std::vector<float> codes(source.panels * source.blocks * kPanelColumns * column_bytes / 4);
  run(under_test.quantize, {source.packed(), format, bytes_of(codes)});
  return codes;
}

// Random weights in any format.
struct AnyWeights {
  Format format;
  int panels;
  int blocks;
  Weights floats{format, is_coded(format) ? 0 : panels, blocks};
  std::vector<uint8_t> codes =
      is_coded(format) ? random_codes(format, panels, blocks) : std::vector<uint8_t>{};

  Packed packed() {
    if (!is_coded(format)) return floats.packed();
    return {bytes_of(codes), format, panels, blocks, random_grid()};
  }
};

// With `round_to_bf16`, coded weights take their activations as integers.
void multiply(Format format, bool round_to_bf16, Epilogue epilogue, int rows) {
  // The depth takes two pieces, and neither it nor the width fills its last block or panel.
  constexpr int kColumns = 59;
  const int blocks = rows > 50 ? 18 : 17, depth = blocks * kBlockDepth - 5;
  AnyWeights weights{format, epilogue == Epilogue::swiglu ? 4 : 2, blocks};
  Matrix x{rows, depth}, out{rows, kColumns};
  // The second row's products and sums lie around the smallest normal number.
  for (int k = 0; rows > 1 && k < depth; ++k) x.values[depth + k] = random_float(-119);
  const auto bias = random_floats(weights.panels * kPanelColumns);
  std::vector<float> staging(rows * blocks * kBlockDepth);
  run(is_coded(format) && round_to_bf16 ? under_test.quantized_matmul : under_test.matmul,
      {x.rows(), weights.packed(), rows % 2 ? bias.data() : nullptr, epilogue, round_to_bf16,
       bytes_of(staging), out.rows()});
  print_hash(std::string("matmul/") + name_of(format) +
                 (round_to_bf16 ? "/rounded/" : "/unrounded/") + kEpilogueNames[int(epilogue)] +
                 "/" + std::to_string(rows),
             out.values);
}

// The last row of passes of every height, and whole numbers, which sum alike in any order.
void multiply_in_any_order() {
  constexpr int kBlocks = 35, kDepth = kBlocks * kBlockDepth, kColumns = 64, kRows = 70;
  Weights weights{Format::bf16, 2, kBlocks}, whole = weights;
  Matrix x{kRows, kDepth}, whole_x = x, out{kRows, kColumns};
  auto small = [] { return float(int(random_bits() % 65) - 32); };
  for (float& value : whole_x.values) value = small();
  for (uint32_t& word : whole.words) word = std::bit_cast<uint32_t>(small()) >> 16;
  for (uint32_t& word : whole.words) word |= std::bit_cast<uint32_t>(small());
  std::vector<float> staging(kRows * kDepth);
  for (int32_t rows = 1; rows <= kRows; ++rows) {
    auto last_rows = [&](Matrix& from, Weights& by) {
      const Rows last{from.values.data() + (kRows - rows) * kDepth, kDepth, kDepth, &rows};
      run(under_test.matmul,
          {last, by.packed(), nullptr, Epilogue::store, true, bytes_of(staging), out.rows()});
      return out.values.begin() + rows * kColumns;
    };
    const auto end = last_rows(x, weights);
    print_hash("matmul/bf16/rounded/last_row/" + std::to_string(rows), {end - kColumns, end});
    print_hash("whole_numbers/" + std::to_string(rows),
               {out.values.begin(), last_rows(whole_x, whole)});
  }
}

void embed(Format format) {
  AnyWeights table{format, 2, 3};
  const int32_t tokens[] = {100, 117, 158, 159, 3};
  Matrix out{5, 91};
  run(under_test.embed, {tokens, table.packed(), 100, 59, 1.7f, out.rows()});
  print_hash(std::string("embed/") + name_of(format), out.values);
}

void rescore(Format format) {
  AnyWeights table{format, 2, 3};
  Matrix scores{4, 40}, kept{4, 59}, logits{4, 59}, a{4, 91}, b{4, 91};
  int32_t indices[59];
  for (int32_t& index : indices) index = int(random_bits() % 80) - 40;
  run(under_test.select_columns, {scores.rows(), indices, kept.rows()});
  print_hash(std::string("select_columns/") + name_of(format), kept.values);
  run(under_test.rescore, {kept.rows(), a.rows(), b.rows(), table.packed(), logits.rows()});
  print_hash(std::string("rescore/") + name_of(format), logits.values);
}

void convolve(Epilogue epilogue) {
  constexpr int kTaps = 3, kGroups = 5;
  const int32_t table[] = {0, 0, 0, 0, 1, 2, 2};
  Matrix x{7, 18 * kGroups}, dynamic{7, kTaps * kGroups}, out{7, x.columns};
  const auto base = random_floats(kTaps * x.columns);
  Layout layout = {};
  layout.table = table;
  run(under_test.convolve,
      {x.rows(), base.data(), kTaps, dynamic.rows(), layout, epilogue, out.rows()});
  print_hash(std::string("convolve/") + kEpilogueNames[int(epilogue)], out.values);
}

void normalize() {
  Matrix x{5, 203}, out{5, 203};
  const auto weight = random_floats(x.columns);
  run(under_test.rms_norm,
      {x.rows(), 203, weight.data(), nullptr, 1e-5f, Epilogue::add, out.rows()});
  print_hash("rms_norm", out.values);
  run(under_test.rms_norm,
      {x.rows(), 29, weight.data(), weight.data() + 29, 1e-5f, Epilogue::store, out.rows()});
  print_hash("layer_norm", out.values);
}

void attend(Format format, int head_dim) {
  constexpr int kRows = Sequence::kRows, kPages = Sequence::kPages, kKvHeads = 2, kGroup = 2;
  const Sequence sequence;
  const Layout layout = sequence.layout();
  std::vector<float> pool(kPages * kKvHeads * 2 * kPageTokens * ((head_dim + 15) / 16 * 16));
  const KvPages cache{bytes_of(pool), format, kKvHeads, head_dim};
  const std::string suffix = std::string("/") + name_of(format) + "/" + std::to_string(head_dim);

  Matrix angles{kRows, head_dim};
  auto frequencies = random_floats(head_dim / 2);
  for (float& frequency : frequencies) frequency *= frequency;
  run(under_test.rope_angles, {layout.position, 0, frequencies.data(), angles.rows()});
  print_hash("rope_angles" + suffix, angles.values);

  const int kv_width = kKvHeads * head_dim;
  Matrix q{kRows, kGroup * kv_width}, k{kRows, kv_width}, v{kRows, kv_width}, out = q;
  const auto norm = random_floats(head_dim, 3);
  run(under_test.rope_and_cache, {q.rows(), k.rows(), v.rows(), norm.data(), norm.data(), 1e-6f,
                                  angles.rows(), layout, cache});
  print_hash("rope" + suffix, q.values);
  print_hash("cache" + suffix, pool);

  // Threads divide the segments only if there is room for the partial results.
  alignas(64) static float partials[1 << 19];
  for (int64_t room : {size_t{0}, std::size(partials)}) {
    run(under_test.attention,
        {q.rows(), layout, {}, cache, kGroup, 0, 0.2f, partials, room, out.rows()});
    print_hash((room ? "attention/by_segment" : "attention/by_job") + suffix, out.values);
    run(under_test.attention,
        {q.rows(), layout, {.behind = 37}, cache, kGroup, 0, 0.2f, partials, room, out.rows()});
    print_hash((room ? "window/by_segment" : "window/by_job") + suffix, out.values);
    run(under_test.attention, {q.rows(),
                               layout,
                               {},
                               cache,
                               kGroup,
                               0,
                               0.2f,
                               partials,
                               room,
                               out.rows(),
                               2.f,
                               q.values.data()});
    print_hash((room ? "sinks/by_segment" : "sinks/by_job") + suffix, out.values);
    std::vector<int32_t> groups(2 * q.count);
    for (int row = 0; row < q.count; ++row)
      groups[2 * row] = row / 16, groups[2 * row + 1] = row / 8 + 1;
    run(under_test.attention, {q.rows(),
                               layout,
                               {},
                               cache,
                               kGroup,
                               0,
                               0.2f,
                               partials,
                               room,
                               out.rows(),
                               0,
                               nullptr,
                               {groups.data(), 2},
                               4});
    print_hash((room ? "chosen/by_segment" : "chosen/by_job") + suffix, out.values);
  }
}

void process_and_rank() {
  constexpr int kRows = 12, kColumns = 2501, kSeen = 300;
  Matrix logits{kRows, kColumns}, out{kRows, kColumns}, ranked{kRows, 1 + 2 * kTopLogprobs};
  int32_t seen[kSeen];
  uint32_t allowed[kColumns / 32 + 1];
  for (int32_t& id : seen) id = random_bits() % 400;
  for (uint32_t& word : allowed) word = random_bits();
  const Bias biases[] = {{7, 0.3f}, {2500, -1.f}};
  std::vector<LogitsParams> params(kRows);
  for (int row = 0; row < kRows; ++row) {
    LogitsParams& own = params[row];
    own.seen = seen, own.seen_count = kSeen, own.prompt_count = 100;
    own.biases = biases, own.bias_count = 2, own.allowed = allowed;
    own.repetition_penalty = 1.2f, own.frequency_penalty = 0.1f, own.presence_penalty = -0.3f;
    own.temperature = 0.3f, own.top_k = row % 2 * 200;
    own.top_p = 1 - row % 3 * 0.1f, own.min_p = row / 6 * 0.01f;
  }
  std::vector<Candidate> work(kRows * kColumns);
  run(under_test.process_logits, {logits.rows(), params.data(), bytes_of(work), out.rows()});
  print_hash("process_logits", out.values);
  run(under_test.top_logits, {logits.rows(), ranked.rows()});
  print_hash("top_logits", ranked.values);
}

void cap_and_pick() {
  constexpr int kRows = 32;
  Matrix logits{kRows, 2501}, out{kRows, 1 + 2 * kPickChoices};
  run(under_test.soft_cap, {logits.rows(), 9.f, 30.f});
  print_hash("soft_cap", logits.values);
  float temperature[kRows];
  uint64_t noise_key[kRows];
  for (int row = 0; row < kRows; ++row) {
    temperature[row] = row % 4 * 0.7f;
    noise_key[row] = random_bits() * 0x9E3779B97F4A7C15u;
  }
  run(under_test.pick, {logits.rows(), 4096, temperature, noise_key, out.rows()});
  print_hash("pick", out.values);
}

}  // namespace
}  // namespace truedraft

int main() {
  using namespace truedraft;
  for (Epilogue epilogue : {Epilogue::store, Epilogue::add, Epilogue::swiglu, Epilogue::up}) {
    for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 64, 250}) {
      multiply(Format::bf16, true, epilogue, rows);
      for (Format format : kQuantizedFormats) multiply(format, true, epilogue, rows);
    }
    for (Format format : kFormats) {
      for (int rows : {1, 4, 13, 40}) multiply(format, false, epilogue, rows);
    }
  }
  for (int index = 0; index < kCodingCount; ++index) {
    const Format format = coded_format(index);
    for (int rows : {1, 7, 53}) {
      if (kCodings[index].coding.levels == Coding::floating) break;
      multiply(format, true, Epilogue::store, rows);
    }
    multiply(format, false, Epilogue::store, 14);
    embed(format);
  }
  multiply_in_any_order();
  for (Format format : kFormats) embed(format);
  for (Format format : kQuantizedFormats) {
    for (Format from : kFormats) {
      Weights source{from, 3, 7};
      print_hash(std::string("quantize/") + name_of(from) + "/" + name_of(format),
                 quantize(source, format));
    }
  }
  for (Format format : kFormats) rescore(format);
  for (Format format : kQuantizedFormats) rescore(format);
  for (Epilogue epilogue : {Epilogue::store, Epilogue::add}) convolve(epilogue);
  normalize();
  for (Format format : {Format::bf16, Format::f32, Format::int8}) {
    for (int head_dim : {22, 80}) attend(format, head_dim);
    attend_to_latents(format);
  }
  for (int rows : {1, 2, 7, 40}) {
    mix_experts(Format::fp8, false, rows);
    for (bool in_integers : {false, true}) mix_experts(Format::int4, in_integers, rows);
  }
  for (Glu glu : {Glu::geglu, Glu::swiglu_oai}) mix_experts(Format::int4, true, 7, glu);
  activate();
  recur();
  blend_streams();
  process_and_rank();
  cap_and_pick();
}
