// Stands in for the kernels' own intrinsics.cuh, so that a C++ compiler builds them for the CPU.
#pragma once
#include "tensor_map.h"

struct Index { unsigned x; };
struct half { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
using Descriptor = unsigned long long;
struct Barrier { unsigned short count, pending; int bytes : 31; unsigned phase : 1; };
enum Scope { WARP = 1, BLOCK_SCOPE, CLUSTER_SCOPE };

extern "C" {
extern Index threadIdx, blockIdx, gridDim;
void emulate_barrier(Scope);
float emulate_widen(unsigned short bits, bool is_bfloat16);
unsigned emulate_narrow(float, bool is_bfloat16);
float shuffle(float, int lanes);
char* shared_memory();
void start_barrier(Barrier*, int count);
void arrive(Barrier*), expect_bytes(Barrier*, int bytes);
void await_phase(Barrier*, int parity);
void emulate_copy(void* to, const void* source);
void arrive_after_copies(Barrier*);
void copy_bulk(void* to, const void* source, int bytes, Barrier*);
void copy_patches(void* to, const TensorMap*, int channel, int x, int y, int image, int dx, int dy, Barrier*);
void copy_to_block(float* to, const float* x, Barrier*, int block);
void emulate_load_matrices(unsigned* x, const void* row, bool is_transposed);
void emulate_mma(bool is_bfloat16, float* sums, const unsigned* a, unsigned b0, unsigned b1);
void emulate_wgmma(bool is_bfloat16, float* sums, int count, const unsigned* registers, Descriptor a, Descriptor b);
void commit_wgmma();
void emulate_await_wgmma(int pending);
void await_inputs();

float fabsf(float), sqrtf(float), floorf(float), ceilf(float), rintf(float), expf(float), logf(float);
float log1pf(float), tanhf(float), erff(float), sinf(float), cosf(float);
float fminf(float, float), fmaxf(float, float), copysignf(float, float), fmaf(float, float, float);
}

#ifndef IS_EMULATOR
#define DEFINE_KERNEL(size, has_map)                                                                 \
  static void body(const Tensors t, const TensorMap& map);                                          \
  extern "C" const int parameter_bytes = sizeof(Tensors), cluster_size = size, takes_map = has_map; \
  extern "C" void kernel(const Tensors* t, const TensorMap* map) { body(*t, *map); }                \
  static void body(const Tensors t, const TensorMap& map)
#define KERNEL(threads, blocks) DEFINE_KERNEL(1, false)
#define MAPPED_KERNEL(threads, blocks) DEFINE_KERNEL(CLUSTER_SIZE, true)

#define coarse_tanh tanhf
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline void __syncthreads() { emulate_barrier(BLOCK_SCOPE); }
inline void sync_cluster() { emulate_barrier(CLUSTER_SCOPE); }

constexpr bool is_bfloat16(half) { return false; }
constexpr bool is_bfloat16(bfloat16) { return true; }
inline float widen(half x) { return emulate_widen(x.bits, false); }
template <class T> unsigned pack(T type, float low, float high) {
  return emulate_narrow(low, is_bfloat16(type)) | emulate_narrow(high, is_bfloat16(type)) << 16;
}
inline unsigned shared_address(const void* p) { return static_cast<const char*>(p) - shared_memory(); }
template <bool> void copy_async(void* to, const void* source, bool is_real) { emulate_copy(to, is_real ? source : nullptr); }
inline void copy_tile(void* to, const TensorMap* map, int column, int row, Barrier* barrier) {
  copy_patches(to, map, column, row, 0, 0, 0, 0, barrier);
}
template <int PENDING> void await_wgmma() { emulate_await_wgmma(PENDING); }
template <bool TRANSPOSED> void load_matrices(unsigned (&x)[4], const void* row) { emulate_load_matrices(x, row, TRANSPOSED); }
template <class T> void mma(T type, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  emulate_mma(is_bfloat16(type), sums, a, b0, b1);
}
template <class T, int COUNT> void wgmma(T type, float (&sums)[COUNT], Descriptor a, Descriptor b) {
  emulate_wgmma(is_bfloat16(type), sums, COUNT, nullptr, a, b);
}
template <int COUNT> void wgmma(bfloat16, float (&sums)[COUNT], const unsigned (&a)[4], Descriptor b) {
  emulate_wgmma(true, sums, COUNT, a, 0, b);
}
inline int same_in_warp(int x) { return x; }
template <int> void give_registers() {}
template <int> void take_registers() {}
inline void await_copies() {}
inline void prefetch(const void*, int) {}
inline void prefetch_map(const TensorMap*) {}
inline void publish_barriers() {}
inline void publish_to_wgmma() {}
inline void begin_wgmma() { emulate_barrier(WARP); }
template <class T> void pin(T&) {}
#endif
