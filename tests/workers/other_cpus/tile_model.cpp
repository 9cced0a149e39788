// A software model of AMX, for LD_PRELOAD. It grants the tiles, and carries out each tile
// instruction when the CPU rejects it, so the code under test is the code that ships.
//
// The semantics are those of Intel's manual. What would fault there ends the process here.
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <cmath>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kTiles = 8, kRows = 16, kRowBytes = 64;

struct Tile {
  int rows, bytes;
  uint8_t data[kRows][kRowBytes];

  template <class T>
  T at(int row, int index) const {
    T value;
    std::memcpy(&value, &data[row][index * sizeof(T)], sizeof(T));
    return value;
  }

  float bf16(int row, int index) const {
    return std::bit_cast<float>(uint32_t{at<uint16_t>(row, index)} << 16);
  }

  template <class T>
  void add(int row, int index, T term) {
    term += at<T>(row, index);
    std::memcpy(&data[row][index * sizeof(T)], &term, sizeof(T));
  }
};

thread_local Tile tiles[kTiles] __attribute__((tls_model("initial-exec")));

std::atomic<int64_t> multiplications;

// `refuse` denies permission. `garble` and `by_height` are faults for the checks to find.
bool is_mode(const char* name) {
  static const char* const mode = std::getenv("TILE_MODEL");
  return mode && std::strcmp(mode, name) == 0;
}

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "tile model: %s\n", rule);
  std::abort();
}

Tile& configured(int number) {
  require(number < kTiles && tiles[number].rows > 0, "the tile is not configured");
  return tiles[number];
}

void load_config(const uint8_t* config) {
  require(config[0] == 1, "the palette is not 1");
  for (int i = 1; i < 16; ++i) require(config[i] == 0, "a reserved byte is set");
  for (int i = 0; i < 16; ++i) {
    const int bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8, rows = config[48 + i];
    require(rows <= (i < kTiles ? kRows : 0) && bytes <= kRowBytes, "a tile is too large");
    require((rows == 0) == (bytes == 0), "a tile has rows or bytes, and not both");
    if (i < kTiles) tiles[i] = {rows, bytes, {}};
  }
}

template <class Body>
void multiply(int sums, int left, int right, Body body) {
  require(sums != left && sums != right && left != right, "a tile is used twice");
  Tile &c = configured(sums), &a = configured(left), &b = configured(right);
  require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows && c.bytes % 4 == 0,
          "the shapes do not fit");
  ++multiplications;
  for (int m = 0; m < c.rows; ++m) body(c, a, b, m);
}

// Even and odd products have a chain each, from zero. Their sum is then added to the result.
void dot_bf16(Tile& c, const Tile& a, const Tile& b, int m) {
  float even[kRows] = {}, odd[kRows] = {};
  for (int k = 0; k < b.rows; ++k) {
    for (int n = 0; n < kRows; ++n) {
      even[n] = std::fma(a.bf16(m, 2 * k), b.bf16(k, 2 * n), even[n]);
      odd[n] = std::fma(a.bf16(m, 2 * k + 1), b.bf16(k, 2 * n + 1), odd[n]);
    }
  }
  const bool garbled = is_mode("garble"), regrouped = is_mode("by_height") && c.rows == 11;
  for (int n = 0; n < c.bytes / 4; ++n) {
    if (regrouped) c.add(m, n, even[n]);
    c.add(m, n, garbled || regrouped ? odd[n] : even[n] + odd[n]);
  }
}

template <class Right>
void dot_bytes(Tile& c, const Tile& a, const Tile& b, int m) {
  uint32_t sums[kRows] = {};
  for (int k = 0; k < b.rows; ++k) {
    for (int n = 0; n < kRows; ++n) {
      for (int i = 0; i < 4; ++i) sums[n] += a.at<int8_t>(m, 4 * k + i) * b.at<Right>(k, 4 * n + i);
    }
  }
  for (int n = 0; n < c.bytes / 4; ++n) c.add(m, n, sums[n]);
}

// A three-byte VEX instruction of the 0F38 map.
struct Instruction {
  enum Prefix { none, x66, xF3, xF2 };

  int opcode, prefix, reg, rm, vvvv, length = 5;
  bool in_memory;
  uint8_t* base = nullptr;
  int64_t scaled_index = 0;

  Instruction(const uint8_t* code, const greg_t* registers)
      : opcode(code[3]),
        prefix(code[2] & 3),
        reg(code[4] >> 3 & 7),
        rm(code[4] & 7),
        vvvv(~code[2] >> 3 & 15),
        in_memory(code[4] >> 6 != 3) {
    require(code[0] == 0xC4 && (code[1] & 31) == 2, "this is no tile instruction");
    if (!in_memory) return;
    constexpr int kOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
    const int mode = code[4] >> 6;
    int number = rm;
    if (rm == 4) {
      const int sib = code[length++], index = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
      if (index != 4) scaled_index = registers[kOrder[index]] << (sib >> 6);
      number = sib & 7;
    }
    require(mode != 0 || number != 5, "an address without a base register is not modelled");
    base = reinterpret_cast<uint8_t*>(registers[kOrder[number | (~code[1] >> 2 & 8)]]);
    int32_t offset = mode == 1 ? int8_t(code[length]) : 0;
    if (mode == 2) std::memcpy(&offset, code + length, 4);
    base += offset;
    length += mode * mode;
  }

  bool is(int code, Prefix with) const { return opcode == code && prefix == with; }
};

void execute(const Instruction& op) {
  using enum Instruction::Prefix;
  if (op.is(0x49, none) && op.in_memory) return load_config(op.base + op.scaled_index);
  if (op.is(0x49, none)) return void(std::memset(tiles, 0, sizeof tiles));
  if (op.is(0x5C, xF3)) return multiply(op.reg, op.rm, op.vvvv, dot_bf16);
  if (op.is(0x5E, xF3)) return multiply(op.reg, op.rm, op.vvvv, dot_bytes<uint8_t>);
  if (op.is(0x5E, xF2)) return multiply(op.reg, op.rm, op.vvvv, dot_bytes<int8_t>);
  const bool zeroes = op.is(0x49, xF2), loads = op.is(0x4B, xF2), stores = op.is(0x4B, xF3);
  require(zeroes || loads || stores, "the instruction is not modelled");
  Tile& tile = configured(op.reg);
  if (!stores) std::memset(tile.data, 0, sizeof tile.data);
  for (int row = 0; row < tile.rows; ++row) {
    uint8_t* memory = op.base + row * op.scaled_index;
    if (loads) std::memcpy(tile.data[row], memory, tile.bytes);
    if (stores) std::memcpy(memory, tile.data[row], tile.bytes);
  }
}

bool is_tile_instruction(const uint8_t* code) {
  return code[0] == 0xC4 && (code[1] & 31) == 2 &&
         (code[3] == 0x49 || code[3] == 0x4B || code[3] == 0x5C || code[3] == 0x5E);
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  _mm_setcsr(0x9FC0);  // To nearest, with denormals as zero, whatever the thread's own mode.
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  // A signal costs more than most instructions, so those that follow directly share it.
  do {
    const Instruction op(reinterpret_cast<const uint8_t*>(registers[REG_RIP]), registers);
    execute(op);
    registers[REG_RIP] += op.length;
  } while (is_tile_instruction(reinterpret_cast<const uint8_t*>(registers[REG_RIP])));
}

long grant_tiles() {
  if (is_mode("refuse")) return -EPERM;
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  return sigaction(SIGILL, &action, nullptr);
}

long pass_on(long number, const long* a) {
  register long r10 asm("r10") = a[3], r8 asm("r8") = a[4], r9 asm("r9") = a[5];
  asm volatile("syscall"
               : "+a"(number)
               : "D"(a[0]), "S"(a[1]), "d"(a[2]), "r"(r10), "r"(r8), "r"(r9)
               : "rcx", "r11", "memory");
  return number;
}

}  // namespace

// How many instructions have multiplied tiles, for a test to read.
extern "C" int64_t tile_multiplications() { return multiplications; }

extern "C" long syscall(long number, ...) noexcept {
  constexpr long kGetSupported = 0x1021, kRequestPermission = 0x1023, kTileData = 18;
  long arguments[6], result = 0;
  va_list list;
  va_start(list, number);
  for (long& argument : arguments) argument = va_arg(list, long);
  va_end(list);
  if (number == SYS_arch_prctl && arguments[0] == kGetSupported) {
    *reinterpret_cast<uint64_t*>(arguments[1]) = 1 << kTileData;
  } else if (number == SYS_arch_prctl && arguments[0] == kRequestPermission) {
    result = arguments[1] == kTileData ? grant_tiles() : -EINVAL;
  } else {
    result = pass_on(number, arguments);
  }
  if (result >= 0 || result < -4095) return result;
  errno = -result;
  return -1;
}
