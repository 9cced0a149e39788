// The operands of every op, and the table of kernels that an instruction set provides.
//
// An op is recorded once and replayed, so it holds addresses, and reads the row count on each run.
#pragma once

#include "ops/latent.h"
#include "ops/operands.h"
#include "ops/products.h"
#include "ops/recurrent.h"
#include "ops/streams.h"
#include "runtime/worker.h"

namespace truedraft {

// Writes floating-point weights out in a quantized format.
struct Quantize {
  Packed source;
  Format format;
  std::byte* out;
};

// Normalizes each group of `size` columns separately.
struct RmsNorm {
  Rows x;
  int size;
  const float* weight;
  const float* bias;  // Optional. With it the mean is taken out first, which makes a LayerNorm.
  float eps;
  Epilogue epilogue;  // `store` or `add`.
  Rows out;
};

// Multiplies by the activation of `gates`, which may have one column for several of `x`.
struct Gate {
  Rows x;
  Rows gates;
  Activation activation;
  Epilogue epilogue;  // `store` or `add`.
  Rows out;
};

struct Activate {
  Rows x;
  Activation activation;
  Epilogue epilogue;  // `store` or `add`.
  Rows out;
};

// Looks tokens up in a table that holds the ids [first_id, first_id + ids). Others give zero bits.
struct Embed {
  const int32_t* tokens;
  Packed table;
  int first_id;
  int ids;
  float scale;
  Rows out;
};

// The ids of the n-grams that end at each row, for n from 2 to `longest`, with `heads` ids for each
// n. The hash is the XOR of token * multiplier over the n-gram, from its last token back, and an id
// is offset + hash % size. `end_token` stands for all that is before it, or before position 0.
struct HashNgrams {
  const int32_t* tokens;
  const int32_t* count;
  Layout layout;
  RowPages recent;  // In fp32, with the bits of a token's id in each entry.
  int longest;
  int heads;
  int end_token;
  const int64_t* multipliers;
  const int64_t* sizes;
  const int64_t* offsets;
  int part_ids;  // The table is in parts of this many ids, which start `part_stride` ids apart.
  int part_stride;
  int32_t* ids;  // [all heads][ids_stride]
  int64_t ids_stride;
};

// `x` holds one copy of `out` from each rank, side by side. All but one are zero bits, so a bitwise
// OR merges them.
struct MergeOwned {
  Rows x;
  Rows out;
};

struct SelectRows {
  Rows x;
  const int32_t* indices;  // Optional: without it, a plain copy.
  Rows out;
};

// Column c of `out` is column indices[c] of `x`, or -infinity where that is negative.
struct SelectColumns {
  Rows x;
  const int32_t* indices;
  Rows out;
};

// A filter along the rows that a sequence has in this pass, with zeros before the first:
// y[t] = sum over o of (base[o] + dynamic[t][o][column's group]) * x[t - o].
struct Convolve {
  Rows x;
  const float* base;  // [taps][columns]
  int taps;
  Rows dynamic;  // [taps][groups] in each row.
  Layout layout;
  Epilogue epilogue;  // `store` or `add`.
  Rows out;
};

// Each row of `out` is the cosines and then the sines of one position.
struct RopeAngles {
  const int32_t* positions;
  int back;  // Subtracted from each position, which stops at zero.
  const float* frequencies;
  Rows out;
};

// Rotates neighbouring columns in place, from `offset` on in each head.
struct RotatePairs {
  Rows x;
  int head_dim;
  int offset;
  Rows angles;
  bool backwards;
};

// Normalizes the heads of `q` and `k` in place and rotates as many leading columns as `angles` has,
// then stores `k` and `v` in the cache.
struct RopeAndCache {
  Rows q, k, v;
  const float* q_norm;  // Optional, as is `k_norm`.
  const float* k_norm;
  float eps;
  Rows angles;
  Layout layout;
  KvPages cache;
};

struct Attention {
  Rows q;
  Layout layout;
  Window window;
  KvPages cache;
  int group;         // Query heads for each KV head.
  int group_offset;  // Heads of the first group that belong to an earlier rank.
  float scale;
  float* partials;
  int64_t partials_size;
  Rows out;
  float cap = 0;                 // Unless it is 0, a scaled score becomes cap * tanh(score / cap).
  const float* sinks = nullptr;  // Optional: for each head, the score of a key without a value.
  // Optional: of its whole groups of `group_tokens` positions, a row sees only these.
  Selection selection = {};
  int group_tokens = 1;
};

// x = cap * tanh(x * multiplier / cap), or x * multiplier if cap is 0.
struct SoftCap {
  Rows x;
  float multiplier;
  float cap;
};

// Adds to each logit the sum of a * b * (its id's row of the table). Where `kept` is -infinity, the
// logit becomes -infinity too, and its row of the table is not read.
struct Rescore {
  Rows kept;
  Rows a, b;
  Packed table;
  Rows logits;
};

// Finds the best of `logit + temperature * noise`. A row of `out` is the sum of
// exp(score - best), which is NaN if any logit is NaN or +infinity, and then the score and the id
// of each of the best kPickChoices, best first. Where there are too few, the rest are -infinity and
// -1.
struct Pick {
  Rows logits;
  int first_id;
  const float* temperature;
  const uint64_t* noise_key;
  Rows out;
};

// As `Pick` without noise, but for the best kTopLogprobs, and with the logarithm of the sum.
struct TopLogits {
  Rows logits;
  Rows out;
};

struct LogitsParams;  // `kernels/logits_processor.h` defines it beside the kernel that reads it.

// Writes each row's logits after penalties and biases, and -infinity for tokens that are ruled out.
struct ProcessLogits {
  Rows logits;
  const LogitsParams* params;  // One for each row.
  std::byte* work;             // Room for a `Candidate` for each logit.
  Rows out;
};

// Reads memory as `streams` interleaved runs a thread, to measure bandwidth.
struct ReadMemory {
  const std::byte* data;
  int64_t bytes;
  int streams;
  int prefetch_bytes;
};

// Does `steps` x kProbeFlops of arithmetic on each thread, in registers, to measure the peak.
struct Arithmetic {
  static constexpr int kProbeFlops = 1536;

  int64_t steps;
};

template <class Op>
using Kernel = void (*)(const Op&, const Worker&);

// Every set gives the same bytes, for any number of threads.
struct KernelSet {
  const char* name;
  Kernel<Matmul> matmul;
  Kernel<Matmul> quantized_matmul;
  Kernel<Route> route;
  Kernel<MixExperts> mix_experts;
  Kernel<Quantize> quantize;
  Kernel<RmsNorm> rms_norm;
  Kernel<Gate> gate;
  Kernel<Activate> activate;
  Kernel<Embed> embed;
  Kernel<HashNgrams> hash_ngrams;
  Kernel<MergeOwned> merge_owned;
  Kernel<SelectRows> select_rows;
  Kernel<SelectColumns> select_columns;
  Kernel<Convolve> convolve;
  Kernel<RopeAngles> rope_angles;
  Kernel<RopeAndCache> rope_and_cache;
  Kernel<RotatePairs> rotate_pairs;
  Kernel<Attention> attention;
  Kernel<StoreRows> store_rows;
  Kernel<Compress> compress;
  Kernel<SelectEntries> select_entries;
  Kernel<LatentAttention> latent_attention;
  Kernel<ConvolveHistory> convolve_history;
  Kernel<DeltaRule> delta_rule;
  Kernel<StreamWeights> stream_weights;
  Kernel<BlendStreams> blend_streams;
  Kernel<SoftCap> soft_cap;
  Kernel<Rescore> rescore;
  Kernel<Pick> pick;
  Kernel<TopLogits> top_logits;
  Kernel<ProcessLogits> process_logits;
  Kernel<ReadMemory> read_memory;
  Kernel<Arithmetic> arithmetic;
  Kernel<Arithmetic> integer_arithmetic;
};

}  // namespace truedraft
