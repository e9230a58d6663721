// All PTX that kernels use. The tests' emulator has its own file of this name.
#pragma once

#define KERNEL(threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) kernel(const Tensors t)
#define CLUSTER_KERNEL(threads, blocks, size)                                            \
  extern "C" __global__ void __launch_bounds__(threads, blocks) __cluster_dims__(size, 1, 1) \
      kernel(const Tensors t)

struct half { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
using Descriptor = unsigned long long;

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
#ifdef EARLY_TRIGGER
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#else
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
#endif
}

inline float shuffle(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }

inline char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}
inline unsigned shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// 16 bytes, or zeros where the source is not real.
template <bool THROUGH_L1>
inline void copy_async(void* to, const void* source, bool is_real) {
  const unsigned address = shared_address(to), size = is_real ? 16 : 0;
  if (THROUGH_L1)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(size) : "memory");
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(size) : "memory");
}
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
inline void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
inline void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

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
#include "wgmma.cuh"

inline void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
inline void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
inline void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a register's uses across a wait for the unit that writes it.
inline void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }

inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
inline const float* in_block(const float* shared, int rank) {
  const float* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared), "r"(rank));
  return mapped;
}
#endif
