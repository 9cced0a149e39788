// Inputs from an integer generator, and the hash of a result.
#pragma once

#include <bit>
#include <cstdio>
#include <string>
#include <vector>

#include "kernel_sets.h"
#include "runtime/thread_pool.h"
#include "runtime/tile_permission.h"

namespace truedraft {

extern const KernelSet compiled;
KernelSet with_integers(KernelSet base);

namespace {

#if defined(ON_TILES)
const KernelSet under_test = request_tiles().empty() ? with_tiles(compiled) : KernelSet{};
#elif defined(WITH_INTEGERS)
const KernelSet under_test = with_integers(compiled);
#else
const KernelSet& under_test = compiled;
#endif

constexpr const char* kFloatNames[] = {"bf16", "f16", "f32", "fp8"};
constexpr const char* kEpilogueNames[] = {"store", "add", "swiglu", "up"};
constexpr Format kFormats[] = {Format::bf16, Format::f16, Format::f32};
constexpr Format kQuantizedFormats[] = {Format::int8, Format::int4};

std::string name_of(Format format) {
  return is_coded(format) ? kCodings[coding_index(format)].name : kFloatNames[int(format)];
}

uint32_t random_bits() {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return state >> 32;
}

// Magnitudes are spread over the eight binades below 2^top, so that sums round.
float random_float(int top) {
  const uint32_t bits = random_bits();
  return std::bit_cast<float>((bits & 0x807FFFFFu) | (126 + top - (bits >> 23 & 7)) << 23);
}

std::vector<float> random_floats(size_t count, int top = 1) {
  std::vector<float> values(count);
  for (float& value : values) value = random_float(top);
  return values;
}

template <class T>
std::byte* bytes_of(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

struct Matrix {
  int32_t count;
  int columns;
  std::vector<float> values = random_floats(count * columns);

  Rows rows() { return {values.data(), columns, columns, &count}; }
};

struct Weights {
  Format format;
  int panels;
  int blocks;
  std::vector<uint32_t> words = random_words();

  Packed packed() { return {bytes_of(words), format, panels, blocks}; }

  std::vector<uint32_t> random_words() const {
    auto single = [] { return std::bit_cast<uint32_t>(random_float(-1)); };
    // The fp16 values are below 2, and one in sixteen is subnormal.
    auto half = [&] { return format == Format::f16 ? random_bits() & 0xBFFF : single() >> 16; };
    const int per_word = format == Format::f32 ? 1 : 2;
    std::vector<uint32_t> result(panels * kPanelColumns * blocks * kBlockDepth / per_word);
    for (uint32_t& word : result) {
      word = per_word == 1 ? single() : half();
      if (per_word == 2) word |= half() << 16;
    }
    return result;
  }
};

// Every code and subscale, under scales that keep the products finite.
std::vector<uint8_t> random_codes(Format format, int panels, int blocks) {
  const Coding& coding = kCodings[coding_index(format)].coding;
  const int64_t bytes = panel_bytes(coding, blocks);
  const int width = scale_bytes(coding) / kPanelColumns;
  const int scales = (coding.offset == Coding::minimum ? 2 : 1) * kPanelColumns;
  std::vector<uint8_t> result(panels * bytes);
  for (uint8_t& byte : result) byte = random_bits();
  for (int panel = 0; panel < panels; ++panel) {
    for (int block = 0; block < blocks; block += coding.group) {
      uint8_t* header = result.data() + panel * bytes + panel_bytes(coding, block);
      for (int i = 1; i <= scales; ++i) {
        uint8_t& top = header[i * width - 1];
        top = width == 1 ? 120 + top % 6 : (top & 0x83) | 0x38;
      }
      for (int i = subscales_start(coding); i < header_bytes(coding); ++i) {
        if (coding.subscale == Coding::e4m3) header[i] &= 0x7F;
      }
    }
  }
  return result;
}

const uint32_t* random_grid() {
  static const auto grid = [] {
    std::vector<uint32_t> words(256);
    for (uint32_t& word : words) word = random_bits() & 0x33333333u;
    return words;
  }();
  return grid.data();
}

template <class Op>
void run(Kernel<Op> kernel, const Op& op) {
  static ThreadPool pool({0, 1, 2}, false);
  pool.run({[&](const Worker& worker) { kernel(op, worker); }});
}

void print_hash(const std::string& name, const std::vector<float>& values) {
  unsigned long long hash = 0xCBF29CE484222325u;
  for (float value : values) {
    hash = std::rotl((hash ^ std::bit_cast<uint32_t>(value)) * 0x100000001B3u, 29);
  }
  std::printf("%s %016llx\n", name.c_str(), hash);
}

// A chain over two segments, ending in a sibling whose slot is not its position.
struct Sequence {
  static constexpr int kRows = 301, kPages = kRows / kPageTokens + 1;

  std::vector<int32_t> position, slot, parent, visible, table, pages;

  Sequence() : table(kRows) {
    for (int row = 0; row < kRows; ++row) {
      const bool sibling = row == kRows - 1;
      position.push_back(row - sibling);
      slot.push_back(row);
      parent.push_back(row - 1 - sibling);
      visible.push_back(sibling ? row - 1 : row + 1);
    }
    for (int page = kPages; page-- > 0;) pages.push_back(page);
  }

  Layout layout() const {
    return {position.data(), slot.data(),  parent.data(),
            visible.data(),  table.data(), pages.data()};
  }
};

}  // namespace
}  // namespace truedraft
