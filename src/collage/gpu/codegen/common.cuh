// Loads, stores and arithmetic that all generated kernels share.
#pragma once
#include "intrinsics.cuh"

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define INFINITE __uint_as_float(0x7f800000)

using boolean = unsigned char;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_half = is_same<T, half> || is_same<T, bfloat16>;

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

inline float widen(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

template <class To, class From>
inline To converted(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_half<From>) return converted<To>(widen(x));
  else if constexpr (is_half<To>) return To{(unsigned short)pack(To{}, x, 0.0f)};
  else if constexpr (is_same<To, boolean>) return x != 0;
  else return To(x);
}

template <class T, int COUNT>
struct alignas(least(16, sizeof(T) * COUNT)) Packet { T at[COUNT]; };

// With IS_PACKET, the elements lie side by side and are aligned.
template <int STRIDE, bool IS_PACKET, class R, int COUNT, class T>
inline void load(R (&x)[COUNT], const T* p) {
  if constexpr (IS_PACKET) {
    const auto packet = *reinterpret_cast<const Packet<T, COUNT>*>(p);
    EACH(i, COUNT) x[i] = converted<R>(packet.at[i]);
  } else {
    EACH(i, COUNT) x[i] = converted<R>(p[i * STRIDE]);
  }
}

template <int STRIDE, bool IS_PACKET, class R, int COUNT, class T>
inline void store(const R (&x)[COUNT], T* p) {
  if constexpr (IS_PACKET && is_half<T> && is_same<R, float> && COUNT > 1) {
    Packet<unsigned, COUNT / 2> pairs;
    EACH(i, COUNT / 2) pairs.at[i] = pack(T{}, x[2 * i], x[2 * i + 1]);
    *reinterpret_cast<decltype(pairs)*>(p) = pairs;
  } else if constexpr (IS_PACKET) {
    Packet<T, COUNT> packet;
    EACH(i, COUNT) packet.at[i] = converted<T>(x[i]);
    *reinterpret_cast<decltype(packet)*>(p) = packet;
  } else {
    EACH(i, STRIDE ? COUNT : 1) p[i * STRIDE] = converted<T>(x[i]);
  }
}

// Two floats as bfloat16 heads, and the bfloat16 of what those leave.
inline void split(float low, float high, unsigned& heads, unsigned& rests) {
  heads = pack(bfloat16{}, low, high);
  rests = pack(bfloat16{}, low - __uint_as_float(heads << 16), high - __uint_as_float(heads & 0xffff0000));
}

inline float larger(float a, float b) { return a > b || a != a ? a : b; }
inline float smaller(float a, float b) { return a < b || a != a ? a : b; }

// A fit that is off by 4e-5 at most, beside the instruction's own 5e-4. For rungs only.
inline float coarse_erf(float x) {
  const float square = fminf(x * x, 16.0f);
  return coarse_tanh(x * fmaf(square, fmaf(square, -0.00178647f, 0.104081f), 1.12814f));
}

// Gives each of LANES neighbouring threads the sum, or the maximum, of their values.
template <int LANES, bool IS_SUM>
inline float across(float x) {
  _Pragma("unroll") for (int step = 1; step < least(LANES, 32); step *= 2) {
    const float other = shuffle(x, step);
    x = IS_SUM ? x + other : larger(x, other);
  }
  if constexpr (LANES > 32) {
    float* warps = reinterpret_cast<float*>(shared_memory());
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = across<LANES / 32, IS_SUM>(warps[threadIdx.x / LANES * (LANES / 32) + threadIdx.x % (LANES / 32)]);
  }
  return x;
}
