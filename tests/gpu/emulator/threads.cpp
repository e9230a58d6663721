// Runs a kernel's threads as coroutines, one cluster at a time, with the warp-wide instructions.
//
// It is as unkind as a GPU may be: shared memory starts as NaN, a warp runs as far ahead as the
// barriers let it, a copy spoils its target at once, and asynchronous work ends only when awaited.

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define IS_EMULATOR
#include "intrinsics.cuh"

Index threadIdx, blockIdx;

namespace {

using Groups = std::deque<std::vector<std::function<void()>>>;  // The last is not committed yet.
constexpr int RUNNING = 0, ENDED = -1, STACK_BYTES = 1 << 16;

struct Thread {
  ucontext_t context;
  int state, index, rank;
  bool has_awaited;
  Groups copies, products;
  unsigned offered[6];
};

std::vector<Thread> threads;
std::vector<std::vector<char>> shared;
Thread* self;
ucontext_t scheduler;
const std::function<void()>* body;

void require(bool condition, const char* problem) {
  if (!condition) fprintf(stderr, "The emulated GPU fails: %s\n", problem), abort();
}

void start() {
  (*body)();
  require(self->has_awaited, "a thread never awaits the kernel before it");
  self->state = ENDED;
}

bool release(int first, int count, Scope scope) {
  int waiting = 0;
  for (int i = first; i < first + count; ++i) {
    if (threads[i].state != scope && threads[i].state != ENDED) return false;
    waiting += threads[i].state == scope;
  }
  for (int i = first; i < first + count; ++i)
    if (threads[i].state == scope) threads[i].state = RUNNING;
  return waiting;
}

void finish(Groups& groups, int pending) {
  for (; int(groups.size()) > pending + 1; groups.pop_front())
    for (auto& work : groups.front()) work();
}

// Calls `use` once each lane has offered its words.
template <class Use>
void exchange(const void* words, int bytes, Use use) {
  memcpy(self->offered, words, bytes);
  emulate_barrier(WARP);
  const Thread* warp = self - self->index % 32;
  use([=](int lane) { return warp[lane].offered; }, self->index % 32);
  emulate_barrier(WARP);
}

// Of a 16 x 16 factor in a warp's registers.
template <class Words>
float fragment(Words words, bool is_bfloat16, int row, int k) {
  return emulate_widen(words(row % 8 * 4 + k % 8 / 2)[row / 8 + k / 8 * 2] >> k % 2 * 16, is_bfloat16);
}

float described(const char* memory, Descriptor descriptor, bool is_bfloat16, int row, int k) {
  const unsigned address = (descriptor & 0x3fff) * 16 + row / 8 * (descriptor >> 32 & 0x3fff) * 16 + row % 8 * 128 + 2 * k;
  return emulate_widen(*reinterpret_cast<const unsigned short*>(memory + (address ^ (address >> 7 & 7) << 4)), is_bfloat16);
}

}  // namespace

void run_kernel(const std::function<void()>& kernel, int blocks, int size, int cluster, int shared_bytes) {
  static std::vector<char> stacks;
  const int count = size * cluster;
  if (int(stacks.size()) < count * STACK_BYTES) stacks.resize(count * STACK_BYTES);
  threads.resize(count);
  body = &kernel;
  for (int first = 0; first < blocks; first += cluster) {
    shared.assign(cluster, std::vector<char>(shared_bytes, -1));
    for (int i = 0; i < count; ++i) {
      Thread& own = threads[i];
      own.state = RUNNING, own.index = i % size, own.rank = i / size, own.has_awaited = false;
      own.copies.assign(1, {}), own.products.assign(1, {});
      getcontext(&own.context);
      own.context.uc_stack = {&stacks[i * STACK_BYTES], 0, STACK_BYTES};
      own.context.uc_link = &scheduler;
      makecontext(&own.context, start, 0);
    }
    for (bool goes_on = true; goes_on;) {
      for (int warp = 0; warp < count; warp += 32) do {
        for (self = &threads[warp]; self <= &threads[warp + 31]; ++self) {
          threadIdx.x = self->index, blockIdx.x = first + self->rank;
          if (self->state == RUNNING) swapcontext(&scheduler, &self->context);
        }
      } while (release(warp, 32, WARP));
      goes_on = release(0, count, CLUSTER);
      for (int block = 0; block < count; block += size) goes_on |= release(block, size, BLOCK_SCOPE);
    }
    for (const Thread& own : threads) require(own.state == ENDED, "threads wait at different barriers");
  }
}

void emulate_barrier(Scope scope) {
  self->state = scope;
  swapcontext(&self->context, &scheduler);
}

float emulate_widen(unsigned short bits, bool is_bfloat16) {
  return is_bfloat16 ? __builtin_bit_cast(float, unsigned(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

unsigned emulate_narrow(float x, bool is_bfloat16) {
  if (!is_bfloat16) return __builtin_bit_cast(unsigned short, _Float16(x));
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void await_inputs() { self->has_awaited = true; }
char* shared_memory() { return shared[self->rank].data(); }

const float* in_block(const float* p, int rank) {
  return reinterpret_cast<float*>(shared[rank].data() + (reinterpret_cast<const char*>(p) - shared_memory()));
}

float shuffle(float x, int lanes) {
  exchange(&x, sizeof x, [&](auto words, int lane) { memcpy(&x, words(lane ^ lanes), sizeof x); });
  return x;
}

void emulate_copy(void* to, const void* source) {
  require(size_t(static_cast<char*>(to) - shared_memory()) + 16 <= shared[0].size(), "a copy leaves shared memory");
  require(size_t(source) % 16 == 0, "a copy is not aligned");
  memset(to, -1, 16);
  self->copies.back().push_back([=] { source ? memcpy(to, source, 16) : memset(to, 0, 16); });
}
void commit_copies() { self->copies.emplace_back(); }
void emulate_await_copies(int pending) { finish(self->copies, pending); }
void commit_wgmma() { self->products.emplace_back(); }
void emulate_await_wgmma(int pending) { finish(self->products, pending); }

void emulate_load_matrices(unsigned* x, const void* row, bool is_transposed) {
  exchange(&row, sizeof row, [&](auto words, int lane) {
    const auto at = [&](int matrix, int i, int j) -> unsigned {
      const unsigned short* own;
      memcpy(&own, words(8 * matrix + (is_transposed ? j : i)), sizeof own);
      return own[is_transposed ? i : j];
    };
    for (int m = 0; m < 4; ++m) x[m] = at(m, lane / 4, lane % 4 * 2) | at(m, lane / 4, lane % 4 * 2 + 1) << 16;
  });
}

void emulate_mma(bool is_bfloat16, float* sums, const unsigned* a, unsigned b0, unsigned b1) {
  const unsigned own[] = {a[0], a[1], a[2], a[3], b0, b1};
  exchange(own, sizeof own, [&](auto words, int lane) {
    for (int i = 0; i < 4; ++i)
      for (int k = 0; k < 16; ++k) {
        const unsigned b = words((lane % 4 * 2 + i % 2) * 4 + k % 8 / 2)[4 + k / 8] >> k % 2 * 16;
        sums[i] += fragment(words, is_bfloat16, lane / 4 + i / 2 * 8, k) * emulate_widen(b, is_bfloat16);
      }
  });
}

void emulate_wgmma(bool is_bfloat16, float* sums, int count, const unsigned* registers, Descriptor a, Descriptor b) {
  const int lane = self->index % 32, row = self->index % 128 / 32 * 16 + lane / 4;
  const char* memory = shared_memory();
  float rows[2][16] = {};
  if (registers)
    exchange(registers, 16, [&](auto words, int) {
      for (int i = 0; i < 32; ++i) rows[i / 16][i % 16] = fragment(words, is_bfloat16, lane / 4 + i / 16 * 8, i % 16);
    });
  self->products.back().push_back([=]() mutable {
    for (int i = 0; i < 32 && !registers; ++i) rows[i / 16][i % 16] = described(memory, a, is_bfloat16, row + i / 16 * 8, i % 16);
    for (int i = 0; i < count; ++i)
      for (int k = 0; k < 16; ++k)
        sums[i] += rows[i / 2 % 2][k] * described(memory, b, is_bfloat16, i / 4 * 8 + lane % 4 * 2 + i % 2, k);
  });
}
