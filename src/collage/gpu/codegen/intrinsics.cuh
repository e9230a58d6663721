// All PTX that kernels use. The tests' emulator has its own file of this name.
#pragma once

#define KERNEL(threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) kernel(const Tensors t)

struct half { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

inline float widen(half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
inline unsigned pack(half, float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
inline unsigned pack(bfloat16, float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A kernel starts while the one before it still runs. Until this, it may read only constants.
inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline float shuffle(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }

inline char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}
inline unsigned shared_address(const void* p) { return __cvta_generic_to_shared(p); }

inline float coarse_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Four 8x8 matrices, of which each lane names one row.
template <bool TRANSPOSED>
inline void load_matrices(unsigned (&x)[4], const void* row) {
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(shared_address(row)) : "memory");
}

#define DEFINE_MMA(Element, type)                                                             \
  inline void mma(Element, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                        \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                      \
  }
DEFINE_MMA(half, "f16")
DEFINE_MMA(bfloat16, "bf16")

#ifdef USES_WGMMA
using Descriptor = unsigned long long;
using Barrier = unsigned long long;
struct alignas(64) TensorMap { char bytes[128]; };
#include "wgmma.cuh"

#if CLUSTER_SIZE > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER_SIZE, 1, 1)
#else
#define IN_CLUSTERS
#endif
#define MAPPED_KERNEL(threads, blocks)                                       \
  extern "C" __global__ void __launch_bounds__(threads, blocks) IN_CLUSTERS \
      kernel(const Tensors t, const __grid_constant__ TensorMap map)

inline void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
inline void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
inline void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a register's uses across a wait for the unit that uses it too.
inline void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
inline void pin(unsigned& x) { asm volatile("" : "+r"(x)::"memory"); }
inline int same_in_warp(int x) { return __shfl_sync(~0u, x, 0); }
template <int COUNT>
inline void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

inline void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
inline unsigned address_in(const void* shared, int block) {
  unsigned mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(shared_address(shared)), "r"(block));
  return mapped;
}

// A barrier's phase ends when all have arrived, and the bytes that it expects have too.
inline void start_barrier(Barrier* barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
}
inline void publish_barriers() {
  if (CLUSTER_SIZE > 1) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  publish_to_wgmma();
}
inline void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
// It also arrives.
inline void expect_bytes(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
inline void await_phase(Barrier* barrier, int parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// 16 bytes, or zeros where the source is not real.
template <bool THROUGH_L1>
inline void copy_async(void* to, const void* source, bool is_real) {
  const unsigned address = shared_address(to), size = is_real ? 16 : 0;
  if (THROUGH_L1)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(size) : "memory");
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(size) : "memory");
}
inline void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// These count their bytes on a barrier of the block that gets them.
inline void copy_bulk(void* to, const void* source, int bytes, Barrier* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(source), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}
inline void copy_tile(void* to, const TensorMap* map, int column, int row, Barrier* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)) : "memory");
}
inline void copy_patches(void* to, const TensorMap* map, int channel, int x, int y, int image,
                         unsigned short dx, unsigned short dy, Barrier* barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
               ::"r"(shared_address(to)), "l"(map), "r"(channel), "r"(x), "r"(y), "r"(image),
               "r"(shared_address(barrier)), "h"(dx), "h"(dy) : "memory");
}
// Four floats.
inline void copy_to_block(float* to, const float* x, Barrier* barrier, int block) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(address_in(to, block)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]),
               "r"(address_in(barrier, block)) : "memory");
}
inline void prefetch(const void* p, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(bytes));
}
inline void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }
#endif
