// The calls to cuBLASLt and cuDNN that Collage makes, as plain loops. A descriptor is its numbers.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <ranges>
#include <vector>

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

enum { CHANNELS_LAST, TYPE, N, C, H, W };  // of a tensor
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

// A descriptor of cuDNN's graph interface, and the attributes that are read.
struct Backend {
  int kind;
  std::map<int, std::vector<long>> numbers;
  std::map<int, std::vector<Backend>> parts;

  long operator()(int key, int i = 0) const { return numbers.at(key).at(i); }
  const Backend& part(int key) const { return parts.at(key).at(0); }
};
enum { MODE, DILATIONS = 102, STEPS, BEFORE = 105, GRAPH = 201, RESULTS, CHOICE = 401, WINDOW = 702, FILTERS, INPUT };
enum { POINTWISE = 750, ADDEND = 752, RESULT, FACTOR = 755, OPERATIONS = 801, DATA_TYPE = 901, SIZES, STRIDES, ID = 906, IDS = 1000, POINTERS };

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

CUDNN_HANDLE() CUDNN_HANDLE(TensorDescriptor) CUDNN_HANDLE(PoolingDescriptor)
int cudnnSetStream(D handle, long stream) { return set(handle, {stream}); }
int cudnnSetTensor4dDescriptor(D t, int last, int type, int n, int c, int h, int w) { return set(t, {last, type, n, c, h, w}); }
int cudnnSetPooling2dDescriptor(D op, int mode, int, int h, int w, int py, int px, int sy, int sx) { return set(op, {py, px, sy, sx, h, w, mode}); }

int cudnnBackendCreateDescriptor(int kind, Backend** made) { return *made = new Backend{kind}, 0; }
int cudnnBackendDestroyDescriptor(Backend* made) { return delete made, 0; }
int cudnnBackendFinalize(Backend*) { return 0; }
int cudnnBackendSetAttribute(Backend* own, int key, int type, long count, const char* elements) {
  const int size = type == 2 ? 1 : type == 0 || type == 3 || type == 6 || type == 15 ? 8 : 4;
  for (long i = 0; i < count; ++i) {
    if (type == 15) own->parts[key].push_back(*reinterpret_cast<Backend* const*>(elements)[i]);
    else memcpy(&own->numbers[key].emplace_back(), elements + i * size, size);
  }
  return 0;
}
// There is one engine, which has no notes and needs no workspace.
int cudnnBackendGetAttribute(Backend* own, int key, int type, long, long* count, Backend** elements) {
  if (key == RESULTS) elements[0]->parts = own->parts;
  return *count = type == 15 || type == 3, 0;
}
int cudnnBackendExecute(D handle, Backend* plan, Backend* arguments) {
  const auto operations = plan->part(CHOICE).part(GRAPH).parts.at(OPERATIONS);
  return enqueue(stream_of(handle), [=, given = arguments->numbers] {
    const auto element = [&](const Backend& tensor, std::array<long, 4> at) {
      const auto& ids = given.at(IDS);
      long offset = 0;
      for (int i = 0; i < 4; ++i) offset += at[i] % tensor(SIZES, i) * tensor(STRIDES, i);
      const long start = given.at(POINTERS).at(std::ranges::find(ids, tensor(ID)) - ids.begin());
      return reinterpret_cast<char*>(start) + offset * (tensor(DATA_TYPE) ? 2 : 4);
    };
    const auto value = [&](const Backend& t, std::array<long, 4> at) { return read(element(t, at), t(DATA_TYPE), 0); };
    const Backend &X = operations[0].part(INPUT), &F = operations[0].part(FILTERS), &window = operations[0].part(WINDOW);
    const Backend& Y = operations.back().part(RESULT);
    for (long n = 0; n < Y(SIZES, 0); ++n) for (long k = 0; k < Y(SIZES, 1); ++k)
      for (long row = 0; row < Y(SIZES, 2); ++row) for (long column = 0; column < Y(SIZES, 3); ++column) {
        const long first = k / (F(SIZES, 0) / (X(SIZES, 1) / F(SIZES, 1))) * F(SIZES, 1);
        float sum = 0;
        for (long i = 0; i < F(SIZES, 2); ++i) for (long j = 0; j < F(SIZES, 3); ++j) {
          const long y = row * window(STEPS, 0) - window(BEFORE, 0) + i * window(DILATIONS, 0);
          const long x = column * window(STEPS, 1) - window(BEFORE, 1) + j * window(DILATIONS, 1);
          for (long c = 0; c < F(SIZES, 1) && y >= 0 && y < X(SIZES, 2) && x >= 0 && x < X(SIZES, 3); ++c)
            sum += value(X, {n, first + c, y, x}) * value(F, {k, c, i, j});
        }
        for (const Backend& step : operations | std::views::drop(1))
          if (step.part(POINTWISE)(MODE)) sum = fmaxf(sum, 0);
          else if (step(FACTOR)) sum += value(step.part(ADDEND), {n, k, row, column});
        write(element(Y, {n, k, row, column}), Y(DATA_TYPE), 0, sum);
      }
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
