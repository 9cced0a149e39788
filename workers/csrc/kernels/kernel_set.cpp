// Compiled once for each instruction set, with KERNEL_SET as its name.
//
// Everything in this folder has internal linkage and avoids the standard library's inline
// functions. Otherwise the linker could keep an AVX-512 copy of one and call it on any CPU.
#include "kernels/attention.h"
#include "kernels/compress.h"
#include "kernels/convolve.h"
#include "kernels/delta_rule.h"
#include "kernels/gate.h"
#include "kernels/indexer.h"
#include "kernels/latent_attention.h"
#include "kernels/logits_processor.h"
#include "kernels/ngrams.h"
#include "kernels/norm.h"
#include "kernels/probes.h"
#include "kernels/quantize.h"
#include "kernels/rescore.h"
#include "kernels/rope.h"
#include "kernels/routing.h"
#include "kernels/rows.h"
#include "kernels/sampling.h"
#include "kernels/streams.h"
#include "kernels/vector_products.h"

#define STRINGIFY(name) #name
#define NAME_OF(name) STRINGIFY(name)

namespace truedraft {

extern const KernelSet KERNEL_SET = {
    .name = NAME_OF(KERNEL_SET),
    .matmul = multiply_floats,
    .quantized_matmul = multiply_quantized,
    .route = route,
    .mix_experts = mix_experts,
    .quantize = quantize,
    .rms_norm = rms_norm,
    .gate = gate,
    .activate = activate,
    .embed = embed,
    .hash_ngrams = hash_ngrams,
    .merge_owned = merge_owned,
    .select_rows = select_rows,
    .select_columns = select_columns,
    .convolve = convolve,
    .rope_angles = rope_angles,
    .rope_and_cache = rope_and_cache,
    .rotate_pairs = rotate_pairs,
    .attention = attention,
    .store_rows = store_rows,
    .compress = compress,
    .select_entries = select_entries,
    .latent_attention = latent_attention,
    .convolve_history = convolve_history,
    .delta_rule = delta_rule,
    .stream_weights = stream_weights,
    .blend_streams = blend_streams,
    .soft_cap = soft_cap,
    .rescore = rescore,
    .pick = pick,
    .top_logits = top_logits,
    .process_logits = process_logits,
    .read_memory = read_memory,
    .arithmetic = arithmetic,
    .integer_arithmetic = integer_arithmetic,
};

}  // namespace truedraft
