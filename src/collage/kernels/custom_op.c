// Registers a library's kernels and routines with ONNX Runtime, as one custom op.
// Of the C files, only this one differs between libraries.

#define _GNU_SOURCE  // for strverscmp
#include <pthread.h>
#include <string.h>

#include "node.h"
#include "small_session.h"

// Defines KERNELS, DOMAIN, ORT_VERSION, CPU_FITS, HOST_BLOCK and BLOCK_PROBE.
#include "kernels.h"

const int64_t KERNEL_COUNT = sizeof KERNELS / sizeof *KERNELS;
void *const *api;

static const char *op_name(const void *op) { return "Kernel"; }
static const char *any_provider(const void *op) { return NULL; }
static int any_type(const void *op, size_t position) { return 0; }
static int default_memory(const void *op, size_t position) { return 0; }
static int variadic(const void *op, size_t position) { return VARIADIC; }
static size_t one_list(const void *op) { return 1; }
static int one(const void *op) { return 1; }
static int not_homogeneous(const void *op) { return 0; }

// OrtCustomOp, as far as API_VERSION reads it.
static const struct {
  uint32_t version;
  const void *entries[22];
} op = {API_VERSION, {
    NULL, op_name, any_provider, any_type, one_list, any_type, one_list, NULL, destroy_node,
    variadic, variadic, default_memory, one, not_homogeneous, one, not_homogeneous,
    create_node, compute_node,
}};

// The probe has the host put four channels into its blocks, which it pads to their width.
static int has_the_same_blocks(void) {
  SmallSession *opened = NULL;
  const char *name = "blocked";
  void *result = NULL, *data;
  Shape shape;
  Status *status = open_small_session(BLOCK_PROBE, sizeof BLOCK_PROBE, &opened);
  if (!status) status = Run(opened->session, NULL, NULL, NULL, 0, &name, 1, &result);
  if (!status) status = read_tensor(result, &data, &shape);
  int is_same = !status && shape.sizes[1] == HOST_BLOCK;
  ReleaseValue(result);
  ReleaseStatus(status);
  close_small_session(opened);
  return is_same;
}

__attribute__((visibility("default")))
Status *RegisterCustomOps(void *options, const ApiBase *base) {
  int is_recent = (api = base->api(API_VERSION)) != NULL;
  if (!is_recent) api = base->api(1);  // enough to say what is wrong
  // A graph that was optimised for other blocks may run, and be wrong.
  if (!(CPU_FITS))
    return CreateStatus(FAIL, "This Collage bundle was built for another kind of CPU: "
                              "optimise the model again, or run its source.onnx.");
  // Up to the version that built this, they have never changed.
  int is_known = !HOST_BLOCK || strverscmp(base->version(), ORT_VERSION) <= 0;
  if (!is_recent || !(is_known || has_the_same_blocks()))
    return CreateStatus(FAIL, "This Collage bundle needs ONNX Runtime " ORT_VERSION
                              ": optimise the model again, or run its source.onnx.");
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static void *domain;  // Sessions keep pointing at it, so it is made once and never freed.
  pthread_mutex_lock(&lock);
  Status *status = NULL;
  if (!domain && !(status = CreateCustomOpDomain(DOMAIN, &domain)))
    status = CustomOpDomain_Add(domain, &op);
  pthread_mutex_unlock(&lock);
  return status ? status : AddCustomOpDomain(options, domain);
}
