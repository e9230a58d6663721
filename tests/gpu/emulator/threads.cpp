// Runs a kernel's threads as coroutines, one cluster at a time, with the warp-wide instructions.
//
// It is as unkind as a GPU may be: shared memory starts as NaN, a warp runs as far ahead as the
// barriers let it, a copy spoils its target at once, and asynchronous work ends as late as it can.

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define IS_EMULATOR
#include "intrinsics.cuh"

Index threadIdx, blockIdx, gridDim;

namespace {

using Groups = std::deque<std::vector<std::function<void()>>>;  // The last is not committed yet.
constexpr int RUNNING = 0, ENDED = -1, AT_PHASE = -2, STACK_BYTES = 1 << 16;

struct Thread {
  ucontext_t context;
  int state, index, rank;
  bool has_awaited;
  const Barrier* awaited;
  int parity;
  Groups products;
  unsigned offered[6];
};

std::vector<Thread> threads;
std::vector<std::vector<char>> shared;
std::deque<std::function<void()>> transfers;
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

template <class T>
T* in_block(T* p, int rank, int bytes = sizeof(T)) {
  const size_t offset = reinterpret_cast<char*>(p) - shared_memory();
  require(offset + bytes <= shared[rank].size(), "an address leaves shared memory");
  return reinterpret_cast<T*>(shared[rank].data() + offset);
}

void count_on(Barrier* barrier, int arrivals, int bytes) {
  require(barrier->count != 0xffff && barrier->pending >= arrivals, "a barrier is not ready for an arrival");
  barrier->pending -= arrivals, barrier->bytes += bytes;
  if (!barrier->pending && !barrier->bytes) barrier->pending = barrier->count, barrier->phase ^= 1;
}

void transfer(void* to, const std::vector<char>& data, Barrier* barrier, int rank) {
  char* const target = in_block(static_cast<char*>(to), rank, data.size());
  memset(target, -1, data.size());
  transfers.push_back([=, own = barrier ? in_block(barrier, rank) : nullptr] {
    memcpy(target, data.data(), data.size());
    if (own) count_on(own, 0, -int(data.size()));
  });
}

std::vector<char> bytes_at(const void* source, int count) {
  require(size_t(source) % 16 == 0, "a copy is not aligned");
  return {static_cast<const char*>(source), static_cast<const char*>(source) + count};
}

bool wake() {
  bool has_woken = false;
  for (Thread& own : threads)
    if (own.state == AT_PHASE && own.awaited->phase != own.parity) own.state = RUNNING, has_woken = true;
  return has_woken;
}

// Up to the next one that ends a phase.
bool finish_transfers() {
  for (; !transfers.empty(); transfers.pop_front()) {
    if (wake()) return true;
    transfers.front()();
  }
  return wake();
}

}  // namespace

void run_kernel(const std::function<void()>& kernel, int blocks, int size, int cluster, int shared_bytes) {
  static std::vector<char> stacks;
  const int count = size * cluster;
  if (int(stacks.size()) < count * STACK_BYTES) stacks.resize(count * STACK_BYTES);
  threads.resize(count);
  body = &kernel, gridDim.x = blocks;
  for (int first = 0; first < blocks; first += cluster) {
    shared.assign(cluster, std::vector<char>(shared_bytes, -1));
    for (int i = 0; i < count; ++i) {
      Thread& own = threads[i];
      own.state = RUNNING, own.index = i % size, own.rank = i / size, own.has_awaited = false;
      own.products.assign(1, {});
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
      goes_on = release(0, count, CLUSTER_SCOPE);
      for (int block = 0; block < count; block += size) goes_on |= release(block, size, BLOCK_SCOPE);
      goes_on = goes_on || finish_transfers();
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

float shuffle(float x, int lanes) {
  exchange(&x, sizeof x, [&](auto words, int lane) { memcpy(&x, words(lane ^ lanes), sizeof x); });
  return x;
}

void start_barrier(Barrier* barrier, int count) { *in_block(barrier, self->rank) = {(unsigned short)count, (unsigned short)count}; }
void arrive(Barrier* barrier) { count_on(barrier, 1, 0); }
void expect_bytes(Barrier* barrier, int bytes) { count_on(barrier, 1, bytes); }
void arrive_after_copies(Barrier* barrier) { transfers.push_back([=] { arrive(barrier); }); }
void await_phase(Barrier* barrier, int parity) {
  self->awaited = barrier, self->parity = parity;
  if (barrier->phase == parity) emulate_barrier(Scope(AT_PHASE));
}

void emulate_copy(void* to, const void* source) {
  transfer(to, source ? bytes_at(source, 16) : std::vector<char>(16), nullptr, self->rank);
}
void copy_bulk(void* to, const void* source, int bytes, Barrier* barrier) {
  transfer(to, bytes_at(source, bytes), barrier, self->rank);
}
void copy_to_block(float* to, const float* x, Barrier* barrier, int block) {
  transfer(to, {reinterpret_cast<const char*>(x), reinterpret_cast<const char*>(x + 4)}, barrier, block);
}

void copy_patches(void* to, const TensorMap* map, int channel, int x, int y, int image, int dx, int dy, Barrier* barrier) {
  const auto [channels, width, height, images] = map->sizes;
  std::vector<char> rows(128 * map->pixels);
  for (int row = 0; row < map->pixels; ++row) {
    const bool is_real = image < images && unsigned(y + dy) < height && unsigned(x + dx) < width;
    const long start = ((long(image) * height + y + dy) * width + x + dx) * channels + channel;
    for (int byte = 0; is_real && byte < 128 && channel + byte / map->itemsize < channels; ++byte)
      rows[128 * row + (byte ^ row % 8 * 16)] = map->address[start * map->itemsize + byte];
    if ((x += map->strides[0]) >= width + map->upper[0]) x = map->lower[0], y += map->strides[1];
    if (y >= height + map->upper[1]) y = map->lower[1], ++image;
  }
  transfer(to, rows, barrier, self->rank);
}

void commit_wgmma() { self->products.emplace_back(); }
void emulate_await_wgmma(int pending) { finish(self->products, pending), emulate_barrier(WARP); }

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
