// ONNX Runtime's wheel has no headers. Its C API is a table that only ever grows, so the few
// entries that are used are declared here by their positions.

#pragma once

#include "custom_op.h"

typedef void Status;
typedef struct { void *const *(*api)(uint32_t); const char *(*version)(void); } ApiBase;
enum { API_VERSION = 17, FAIL = 1, VARIADIC = 2 };

extern void *const *api;
#define ENTRY(position, ...) ((Status *(*)(__VA_ARGS__))api[position])
#define RELEASE(position) ((void (*)(void *))api[position])
#define CreateStatus ENTRY(0, int, const char *)
#define CreateEnv ENTRY(3, int, const char *, void **)
#define CreateSessionFromArray ENTRY(8, void *, const void *, size_t, void *, void **)
#define Run ENTRY(9, void *, void *, const char **, void **, size_t, const char **, size_t, void **)
#define CreateSessionOptions ENTRY(10, void **)
#define DisableMemPattern ENTRY(17, void *)
#define DisableCpuMemArena ENTRY(19, void *)
#define SetSessionLogSeverityLevel ENTRY(22, void *, int)
#define SetSessionGraphOptimizationLevel ENTRY(23, void *, int)
#define SetIntraOpNumThreads ENTRY(24, void *, int)
#define CreateCustomOpDomain ENTRY(26, const char *, void **)
#define CustomOpDomain_Add ENTRY(27, void *, const void *)
#define AddCustomOpDomain ENTRY(28, void *, void *)
#define GetTensorMutableData ENTRY(51, void *, void **)
#define GetDimensionsCount ENTRY(61, void *, size_t *)
#define GetDimensions ENTRY(62, void *, int64_t *, size_t)
#define GetTensorTypeAndShape ENTRY(65, void *, void **)
#define KernelInfoGetAttribute_int64 ENTRY(86, const void *, const char *, int64_t *)
#define KernelInfoGetAttribute_string ENTRY(87, const void *, const char *, char *, size_t *)
#define KernelContext_GetOutputCount ENTRY(89, void *, size_t *)
#define KernelContext_GetInput ENTRY(90, void *, size_t, void **)
#define KernelContext_GetOutput ENTRY(91, void *, size_t, const int64_t *, size_t, void **)
#define ReleaseEnv RELEASE(92)
#define ReleaseStatus RELEASE(93)
#define ReleaseSession RELEASE(95)
#define ReleaseValue RELEASE(96)
#define ReleaseTensorTypeAndShapeInfo RELEASE(99)
#define ReleaseSessionOptions RELEASE(100)
#define KernelInfoGetAttributeArray_int64 ENTRY(163, const void *, const char *, void *, size_t *)
#define KernelInfoGetConstantInput_tensor ENTRY(249, const void *, size_t, int *, void **)
#define KernelContext_ParallelFor ENTRY(274, void *, void (*)(void *, size_t), size_t, size_t, void *)
#define TRY(call) do { Status *status = (call); if (status) return status; } while (0)

static const char OUT_OF_MEMORY[] = "A Collage kernel ran out of memory.";

static inline Status *read_tensor(void *value, void **data, Shape *shape) {
  void *info;
  size_t rank = 0;
  TRY(GetTensorMutableData(value, data));
  TRY(GetTensorTypeAndShape(value, &info));
  Status *status = GetDimensionsCount(info, &rank);
  if (!status) status = GetDimensions(info, shape->sizes, rank < MAX_RANK ? rank : MAX_RANK);
  ReleaseTensorTypeAndShapeInfo(info);
  shape->rank = rank;
  return status;
}
