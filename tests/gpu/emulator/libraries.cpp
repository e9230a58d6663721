// The calls to cuBLASLt and cuDNN that Collage makes, as plain loops. A descriptor is its numbers.

#include <cmath>
#include <cstring>
#include <functional>
#include <map>

extern "C" float emulate_widen(unsigned short bits, bool is_bfloat16);
extern "C" unsigned emulate_narrow(float, bool is_bfloat16);
int enqueue(void* stream, const std::function<void()>& work);

namespace {

struct Numbers : std::map<int, long> {
  long operator()(int key) const { return count(key) ? at(key) : 0; }
};
using D = Numbers*;

int set(D descriptor, std::initializer_list<long> numbers) {
  int key = 0;
  for (long number : numbers) (*descriptor)[key++] = number;
  return 0;
}

// Both libraries number float32 0 and float16 2.
float read(const void* p, long type, long i) {
  return type ? emulate_widen(static_cast<const unsigned short*>(p)[i], type != 2) : static_cast<const float*>(p)[i];
}
void write(void* p, long type, long i, float x) {
  if (type) static_cast<unsigned short*>(p)[i] = emulate_narrow(x, type != 2);
  else static_cast<float*>(p)[i] = x;
}

enum { CHANNELS_LAST, TYPE, N, C, H, W };  // of a tensor or a filter
long place(const Numbers& t, long n, long c, long y, long x) {
  return t(CHANNELS_LAST) ? ((n * t(H) + y) * t(W) + x) * t(C) + c : ((n * t(C) + c) * t(H) + y) * t(W) + x;
}
template <class F>
void fill(const Numbers& t, void* p, F value) {
  for (long n = 0; n < t(N); ++n) for (long c = 0; c < t(C); ++c)
    for (long y = 0; y < t(H); ++y) for (long x = 0; x < t(W); ++x) write(p, t(TYPE), place(t, n, c, y, x), value(n, c, y, x));
}
bool is_inside(const Numbers& t, long y, long x) { return y >= 0 && y < t(H) && x >= 0 && x < t(W); }
void* stream_of(D handle) { return reinterpret_cast<void*>(handle->at(0)); }

}  // namespace

#define HANDLE(create, destroy)                       \
  int create(D* made) { return *made = new Numbers, 0; } \
  int destroy(D made) { return delete made, 0; }
#define CUDNN_HANDLE(kind) HANDLE(cudnnCreate##kind, cudnnDestroy##kind)
#define CUBLAS_SETTER(kind)                                                        \
  int cublasLt##kind##SetAttribute(D made, int key, const void* value, size_t size) { \
    return memcpy(&((*made)[key] = 0), value, size), 0;                            \
  }

extern "C" {

HANDLE(cublasLtCreate, cublasLtDestroy)
HANDLE(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy)
HANDLE(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy)
CUBLAS_SETTER(MatmulDesc) CUBLAS_SETTER(MatmulPreference) CUBLAS_SETTER(MatrixLayout)
int cublasLtMatrixLayoutCreate(D* made, int type, long rows, long columns, long leading) {
  return set(*made = new Numbers, {type, rows, columns, leading});
}
int cublasLtMatrixLayoutDestroy(D made) { return delete made, 0; }
int cublasLtMatmulAlgoGetHeuristic(D, D, D, D, D, D, D, int, void*, int* count) { return *count = 1, 0; }
int cublasLtMatmul(D, D operation, float*, void* a, D of_a, void* b, D of_b, float* beta, void* c, D, void* d, D of_d,
                   void*, void*, size_t, void* stream) {
  enum { TYPE, ROWS, COLUMNS, LEADING, BATCH = 5, STRIDE, TRANS_A = 3, EPILOGUE = 7, BIAS, BIAS_STRIDE = 10 };
  return enqueue(stream, [=, op = *operation, A = *of_a, B = *of_b, R = *of_d, beta = *beta] {
    for (long n = 0; n < std::max(R(BATCH), 1l); ++n) for (long j = 0; j < R(COLUMNS); ++j) for (long i = 0; i < R(ROWS); ++i) {
      const long at = n * R(STRIDE) + j * R(LEADING) + i;
      float x = beta ? read(c, R(TYPE), at) : 0;
      for (long k = 0; k < B(ROWS); ++k)
        x += read(a, A(TYPE), n * A(STRIDE) + (op(TRANS_A) ? i * A(LEADING) + k : k * A(LEADING) + i)) *
             read(b, B(TYPE), n * B(STRIDE) + j * B(LEADING) + k);
      if (op(EPILOGUE) & 4) x += read(reinterpret_cast<void*>(op(BIAS)), R(TYPE), n * op(BIAS_STRIDE) + i);
      if (op(EPILOGUE) & 2) x = fmaxf(x, 0);
      if (op(EPILOGUE) & 32) x *= 0.5f + 0.5f * tanhf(0.7978846f * (x + 0.044715f * x * x * x));
      write(d, R(TYPE), at, x);
    }
  });
}

CUDNN_HANDLE() CUDNN_HANDLE(TensorDescriptor) CUDNN_HANDLE(FilterDescriptor)
CUDNN_HANDLE(ConvolutionDescriptor) CUDNN_HANDLE(ActivationDescriptor) CUDNN_HANDLE(PoolingDescriptor)
int cudnnSetStream(D handle, long stream) { return set(handle, {stream}); }
int cudnnSetTensor4dDescriptor(D t, int last, int type, int n, int c, int h, int w) { return set(t, {last, type, n, c, h, w}); }
int cudnnSetFilter4dDescriptor(D t, int type, int last, int n, int c, int h, int w) { return set(t, {last, type, n, c, h, w}); }
int cudnnSetConvolution2dDescriptor(D op, int py, int px, int sy, int sx, int dy, int dx) { return set(op, {py, px, sy, sx, dy, dx}); }
int cudnnSetPooling2dDescriptor(D op, int mode, int, int h, int w, int py, int px, int sy, int sx) { return set(op, {py, px, sy, sx, h, w, mode}); }
int cudnnSetConvolutionGroupCount(D op, int groups) { return (*op)[6] = groups, 0; }
int cudnnSetConvolutionMathType(D, int) { return 0; }
int cudnnSetActivationDescriptor(D op, int mode) { return set(op, {mode}); }
int cudnnGetConvolutionForwardWorkspaceSize(D, D, D, D, D, int, size_t* size) { return *size = 0; }

int cudnnConvolutionBiasActivationForward(D handle, float*, D of_input, void* input, D of_filters, void* filters, D operation, int,
                                          void*, size_t, float* beta, D, void* residual, D, void* bias, D activation, D of_output, void* output) {
  return enqueue(stream_of(handle), [=, X = *of_input, F = *of_filters, Y = *of_output, op = *operation, beta = *beta, is_relu = activation->at(0) == 1] {
    fill(Y, output, [&](long n, long k, long row, long column) {
      float sum = read(bias, Y(TYPE), k) + (beta ? read(residual, Y(TYPE), place(Y, n, k, row, column)) : 0);
      for (long i = 0; i < F(H); ++i) for (long j = 0; j < F(W); ++j) {
        const long y = row * op(2) - op(0) + i * op(4), x = column * op(3) - op(1) + j * op(5);
        for (long c = 0; c < F(C) && is_inside(X, y, x); ++c)
          sum += read(input, X(TYPE), place(X, n, k / (F(N) / op(6)) * F(C) + c, y, x)) * read(filters, F(TYPE), place(F, k, c, i, j));
      }
      return is_relu && sum < 0 ? 0 : sum;
    });
  });
}

int cudnnPoolingForward(D handle, D operation, float*, D of_input, void* input, float*, D of_output, void* output) {
  return enqueue(stream_of(handle), [=, X = *of_input, Y = *of_output, op = *operation] {
    fill(Y, output, [&](long n, long c, long row, long column) {
      float peak = -INFINITY, sum = 0, count = 0;
      for (long i = 0; i < op(4); ++i) for (long j = 0; j < op(5); ++j) {
        const long y = row * op(2) - op(0) + i, x = column * op(3) - op(1) + j;
        if (!is_inside(X, y, x)) continue;
        const float own = read(input, X(TYPE), place(X, n, c, y, x));
        peak = fmaxf(peak, own), sum += own, ++count;
      }
      return op(6) == 0 ? peak : sum / (op(6) == 1 ? op(4) * op(5) : count);
    });
  });
}

int cudnnSoftmaxForward(D handle, int, int, float*, D of_input, void* input, float*, D, void* output) {
  return enqueue(stream_of(handle), [=, X = *of_input] {
    fill(X, output, [&](long n, long c, long, long) {
      float total = 0;
      for (long k = 0; k < X(C); ++k) total += expf(read(input, X(TYPE), n * X(C) + k) - read(input, X(TYPE), n * X(C) + c));
      return 1 / total;
    });
  });
}

}
