// Matrix products, and the routing that divides rows among experts.
#pragma once

#include "ops/operands.h"

namespace truedraft {

// A product with `groups` matrices of one shape, stored one after another. With `starts`, each
// multiplies its own rows. Without, each multiplies all rows, and has an equal share of the columns
// of `x` and `out`.
struct Matmul {
  Rows x;
  Packed weight;
  const float* bias;  // Optional, padded like the panels.
  Epilogue epilogue;
  bool round_to_bf16;
  std::byte* staging;  // Room for `x` padded to whole blocks.
  Rows out;
  float limit = __builtin_inff();  // A `Glu` keeps the gate below it, and up within it.
  Glu glu = Glu::swiglu;
  int groups = 1;
  // Group g has the rows of `out` from starts[g] to starts[g + 1].
  const int32_t* starts = nullptr;
  const int32_t* picks = nullptr;  // Optional: the row of `x` for each row of `out`.
  Stretch following = {};          // Optional: the weights of the next product, to prefetch.
};

enum class Scoring { softmax, sigmoid, sqrt_softplus };

constexpr int kMaxExperts = 4096;

// The router's result. A pair is a row and one of its experts, and a row's are in index order.
struct Routes {
  int chosen;        // Pairs for each row.
  int32_t* experts;  // For each pair, as are `weights` and `places`.
  float* weights;
  int32_t* places;  // Where the pair is once they are sorted by expert.
  int32_t* rows;    // For each place.
  int32_t* starts;  // Each expert's first place, and then the end.
  int32_t* count;   // The number of pairs.
};

// Chooses each row's experts. Ties go to the lower index.
struct Route {
  Rows logits;
  Scoring scoring;
  const float* bias;  // Optional. It counts for the choice, and not for the weights.
  int groups;         // Experts come only from the `kept_groups` whose best two score most.
  int kept_groups;
  const int32_t* by_token;  // Optional: [token][chosen] experts, in place of any choice.
  int table_tokens;         // A drafter can be given a token beyond these. It counts as token 0.
  const int32_t* tokens;
  bool normalized;
  float scale;
  Routes routes;
  const float* gains = nullptr;  // Optional: one more factor for each expert's weight.
};

// Sums the weighted outputs of each row's experts, in index order.
struct MixExperts {
  Rows placed;
  Routes routes;
  Epilogue epilogue;  // `store` or `add`.
  Rows out;
};

}  // namespace truedraft
