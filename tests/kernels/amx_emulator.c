// Carries out AMX's instructions where the CPU refuses them, as Intel's manual describes them.
// So the tests run the very code that a bundle would hold.

#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

atomic_long products;  // how many tile products have run

static __thread struct { uint8_t palette, start_row, reserved[14]; uint16_t bytes[16]; uint8_t rows[16]; } configuration;
static __thread union { uint8_t bytes[64]; uint16_t halves[32]; float floats[16]; int32_t sums[16]; } tiles[8][16];
static struct sigaction previous;

static const int REGISTERS[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};

static void require(int condition) {
  if (!condition) abort();
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? 0 : x; }

static float widened(uint16_t half) {
  union { uint32_t bits; float number; } x = {(uint32_t)half << 16};
  return flushed(x.number);
}

static void multiply(int sums, int left, int right, int are_bytes) {
  require(sums != left && sums != right && left != right);
  require(configuration.rows[sums] == configuration.rows[left]);
  require(configuration.bytes[sums] == configuration.bytes[right]);
  require(configuration.bytes[left] == 4 * configuration.rows[right]);
  for (int row = 0; row < configuration.rows[sums]; row++)
    for (int depth = 0; depth < configuration.bytes[left] / (2 - are_bytes); depth++)
      for (int column = 0; column < configuration.bytes[sums] / 4; column++) {
        if (are_bytes) {
          int8_t x = tiles[left][row].bytes[depth], y = tiles[right][depth / 4].bytes[4 * column + depth % 4];
          tiles[sums][row].sums[column] += x * y;
          continue;
        }
        float x = widened(tiles[left][row].halves[depth]);
        float y = widened(tiles[right][depth / 2].halves[2 * column + depth % 2]);
        float *sum = &tiles[sums][row].floats[column];
        *sum = flushed(*sum + x * y);
      }
  products++;
}

static void carry_out(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
  require(code[0] == 0xC4 && (code[1] & 0x1F) == 2);  // VEX, in the map 0F38
  int operation = code[3] << 4 | (code[2] & 3), mode = code[4] >> 6, tile = code[4] >> 3 & 7;
  int base = code[4] & 7;
  intptr_t address = 0, stride = 0;
  if (mode != 3) {
    if (base == 4) {
      int index = (*next >> 3 & 7) | !(code[1] & 0x40) << 3;
      stride = index == 4 ? 0 : registers[REGISTERS[index]] << (*next >> 6);
      base = *next++ & 7;
    }
    require(mode || base != 5);  // an address without a base register
    address = registers[REGISTERS[base | !(code[1] & 0x20) << 3]];
    int32_t far;
    if (mode == 1) address += (int8_t)*next++;
    if (mode == 2) address += (memcpy(&far, next, 4), next += 4, far);
  }
  require(operation == 0x490 || (configuration.palette == 1 && configuration.rows[tile]));
  switch (operation) {
    case 0x490:  // ldtilecfg
      memcpy(&configuration, (void *)(address + stride), sizeof configuration);
      memset(tiles, 0, sizeof tiles);
      break;
    case 0x493:  // tilezero
      memset(tiles[tile], 0, sizeof *tiles);
      break;
    case 0x4B1:  // tileloaddt1
    case 0x4B3:  // tileloadd
    case 0x4B2:  // tilestored
      for (int row = 0; row < configuration.rows[tile]; row++) {
        void *memory = (void *)(address + row * stride), *own = tiles[tile][row].bytes;
        int is_load = operation != 0x4B2;
        memcpy(is_load ? own : memory, is_load ? memory : own, configuration.bytes[tile]);
      }
      break;
    case 0x5C2:  // tdpbf16ps
    case 0x5E3:  // tdpbssd
      multiply(tile, base, ~code[2] >> 3 & 15, operation == 0x5E3);
      break;
    default:
      abort();
  }
  registers[REG_RIP] = (greg_t)next;
}

void install(void) {
  struct sigaction action = {.sa_sigaction = carry_out, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, &previous);
}

void uninstall(void) { sigaction(SIGILL, &previous, NULL); }
