// A node of the custom op: packs its weights, and runs its code on the session's own threads.

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "denormals.h"
#include "node.h"
#include "packed.h"
#include "plain_path.h"

// A row of a node's attribute `packings`. The packer is a kernel whose inputs are `count` of the
// node's, from `first` on, and whose output stands in for the node's input `slot`.
typedef struct { int64_t slot, packer, first, count, key, plain_bytes; } Packing;

typedef struct {
  Code code;
  void *state;               // a routine's
  int64_t inputs;            // that a call reads. The packers' follow them.
  void *packed[MAX_INPUTS];  // by slot
  struct { void *data; Shape shape; } constants[MAX_INPUTS];  // Asking the host is slow.
  const char *failure;       // of a packer, for which every call fails
  PlainPath *plain_path;
} Node;

typedef struct {
  Kernel *kernel;
  void *tensors[MAX_INPUTS + MAX_OUTPUTS + 1];
  Shape shapes[MAX_INPUTS + 1];
  Launch launch;
  uint64_t number;
  _Atomic(const char *) failure;
} Call;

static const char DECLINED[] =
    "A Collage kernel declined shapes or values that it is not exact for: "
    "run these inputs on the bundle's source.onnx, as collage.load does by itself.";
static const char NOT_CONSTANT[] = "A Collage kernel's weights must be initializers, not inputs.";
static const char FOREIGN[] = "This model belongs to another Collage library.";

// Each thread has its own scratch memory, so calls may run side by side and it stays in the
// core's cache.
typedef struct {
  int64_t bytes;
  State state;
  uint64_t call;
  _Alignas(64) char data[];
} Scratch;

// Their first versions. Otherwise the library would need the glibc that gave them new ones, 2.34.
#if defined __GLIBC__ && defined __x86_64__
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5")
#elif defined __GLIBC__ && defined __aarch64__
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.17")
#else
#define FIRST_VERSION(name)
#endif
FIRST_VERSION(pthread_key_create);
FIRST_VERSION(pthread_getspecific);
FIRST_VERSION(pthread_setspecific);

static pthread_key_t scratch_key;

__attribute__((constructor)) static void create_scratch_key(void) {
  pthread_key_create(&scratch_key, free);
}

static Scratch *scratch_for(const Call *call) {
  Scratch *scratch = pthread_getspecific(scratch_key);
  int64_t bytes = call->launch.scratch_bytes;  // whole cache lines
  if (!scratch || scratch->bytes < bytes) {
    free(scratch);
    scratch = aligned_alloc(64, sizeof(Scratch) + bytes);
    pthread_setspecific(scratch_key, scratch);
    if (!scratch) return NULL;
    *scratch = (Scratch){.bytes = bytes};
  }
  if (scratch->call != call->number) {
    scratch->call = call->number;
    scratch->state = (State){.tag = -1};
  }
  return scratch;
}

static void run_task(void *data, size_t task) {
  Call *call = data;
  Scratch *scratch = scratch_for(call);
  if (!scratch) {
    call->failure = OUT_OF_MEMORY;
    return;
  }
  if (call->failure) return;
  uint64_t mode = call->launch.flushes_denormals ? flush_denormals() : 0;
  call->kernel(call->tensors, call->shapes, NULL, &scratch->state, scratch->data, task);
  if (call->launch.flushes_denormals) restore_mode(mode);
  if (scratch->state.declined) call->failure = DECLINED;
}

// Asks the kernel for its outputs' shapes and its tasks. Returns 0 if it declines.
static int begin(Call *call, Code code) {
  static _Atomic uint64_t calls;
  call->kernel = code.kernel;
  call->number = ++calls;
  call->failure = NULL;
  if (code.routine) return code.routine->shape(call->tensors, call->shapes, call->launch.outputs);
  State state = {0};
  code.kernel(call->tensors, call->shapes, &call->launch, &state, NULL, -1);
  return !state.declined;
}

typedef struct { void *context; Status *status; } Host;

static void run_on_host(void *context, void (*task)(void *, size_t), size_t tasks, void *data) {
  Host *host = context;
  if (!host->status) host->status = KernelContext_ParallelFor(host->context, task, tasks, 0, data);
}

static Status *fail(const Node *node, const char *failure, void *context) {
  int is_declined = failure == DECLINED || node->code.routine;
  if (is_declined && node->plain_path) return run_plain_path(node->plain_path, context);
  return CreateStatus(FAIL, failure);
}

static Status *run_routine(const Node *node, const Call *call, void *context) {
  Host host = {context, NULL};
  Threads threads = {&host, run_on_host};
  const char *failure = node->code.routine->run(node->state, call->tensors, call->shapes, &threads);
  return failure && !host.status ? fail(node, failure, context) : host.status;
}

static Status *run_tasks(Call *call, void **shared, void *context) {
  int64_t bytes = call->launch.shared_bytes;
  *shared = bytes ? aligned_alloc(64, bytes) : NULL;
  if (bytes && !*shared) return CreateStatus(FAIL, OUT_OF_MEMORY);
  Status *status = KernelContext_ParallelFor(context, run_task, call->launch.tasks, 0, call);
  if (bytes && !status) run_task(call, call->launch.tasks);
  free(*shared);
  return status;
}

Status *compute_node(void *data, void *context) {
  const Node *node = data;
  if (node->failure) return fail(node, node->failure, context);
  Call call;
  void *value;
  for (int64_t i = 0; i < node->inputs; i++) {
    if ((call.tensors[i] = node->packed[i])) continue;
    if ((call.tensors[i] = node->constants[i].data)) {
      call.shapes[i] = node->constants[i].shape;
      continue;
    }
    TRY(KernelContext_GetInput(context, i, &value));
    TRY(read_tensor(value, &call.tensors[i], &call.shapes[i]));
  }
  if (!begin(&call, node->code)) return fail(node, DECLINED, context);
  size_t outputs, empty = 0;
  TRY(KernelContext_GetOutputCount(context, &outputs));
  if (outputs > MAX_OUTPUTS) return CreateStatus(FAIL, FOREIGN);
  for (size_t i = 0; i < outputs; i++) {
    const Shape *shape = &call.launch.outputs[i];
    TRY(KernelContext_GetOutput(context, i, shape->sizes, shape->rank, &value));
    TRY(GetTensorMutableData(value, &call.tensors[node->inputs + i]));
    int64_t elements = 1;
    for (int64_t axis = 0; axis < shape->rank; axis++) elements *= shape->sizes[axis];
    empty += !elements;
  }
  if (empty == outputs) return NULL;
  call.shapes[node->inputs] = call.launch.outputs[0];
  if (node->code.routine) return run_routine(node, &call, context);
  TRY(run_tasks(&call, &call.tensors[node->inputs + outputs], context));
  return call.failure ? fail(node, call.failure, context) : NULL;
}

static int is_listed(int64_t position) {
  return 0 <= position && position < KERNEL_COUNT;
}

typedef struct { Call call; int64_t inputs; } PackerCall;

static int run_packer(void *packed, void *data) {
  PackerCall *packer = data;
  Call *call = &packer->call;
  call->tensors[packer->inputs] = packed;
  for (int64_t task = 0; task < call->launch.tasks && !call->failure; task++) run_task(call, task);
  return !call->failure;
}

// A packer's output has two axes: its words, and the bytes of one.
static Status *pack(Node *node, const Packing *packing, const void *info) {
  if (!is_listed(packing->packer) || packing->slot >= node->inputs || packing->count > MAX_INPUTS)
    return CreateStatus(FAIL, FOREIGN);
  PackerCall packer = {.inputs = packing->count};
  Call *call = &packer.call;
  for (int64_t i = 0; i < packing->count; i++) {
    int is_constant;
    void *value;
    TRY(KernelInfoGetConstantInput_tensor(info, packing->first + i, &is_constant, &value));
    if (!is_constant) {  // as while the host optimises the model, which runs nothing
      node->failure = NOT_CONSTANT;
      return NULL;
    }
    TRY(read_tensor(value, &call->tensors[i], &call->shapes[i]));
  }
  if (!begin(call, KERNELS[packing->packer])) return CreateStatus(FAIL, FOREIGN);
  const int64_t *sizes = call->launch.outputs[0].sizes;
  void *packed = acquire_packed(packing->key, sizes[0] * sizes[1], run_packer, &packer);
  retire_pages(call->tensors[0], packing->plain_bytes);
  if (call->failure == DECLINED) node->failure = DECLINED;
  else if (!(node->packed[packing->slot] = packed)) return CreateStatus(FAIL, OUT_OF_MEMORY);
  return NULL;
}

static Status *set_up(Node *node, const void *info) {
  int64_t position;
  TRY(KernelInfoGetAttribute_int64(info, "kernel", &position));
  TRY(KernelInfoGetAttribute_int64(info, "inputs", &node->inputs));
  if (!is_listed(position) || node->inputs > MAX_INPUTS) return CreateStatus(FAIL, FOREIGN);
  node->code = KERNELS[position];
  if (node->code.routine && !(node->state = node->code.routine->create()))
    return CreateStatus(FAIL, OUT_OF_MEMORY);
  Packing packings[MAX_INPUTS];
  size_t numbers = sizeof packings / sizeof(int64_t);
  TRY(KernelInfoGetAttributeArray_int64(info, "packings", packings, &numbers));
  for (size_t i = 0; i < numbers * sizeof(int64_t) / sizeof(Packing); i++)
    TRY(pack(node, &packings[i], info));
  for (int64_t i = 0; i < node->inputs; i++) {
    int is_constant;
    void *value;
    TRY(KernelInfoGetConstantInput_tensor(info, i, &is_constant, &value));
    if (is_constant) TRY(read_tensor(value, &node->constants[i].data, &node->constants[i].shape));
  }
  return read_plain_path(info, &node->plain_path);
}

void destroy_node(void *data) {
  Node *node = data;
  if (!node) return;
  if (node->state) node->code.routine->destroy(node->state);
  for (int slot = 0; slot < MAX_INPUTS; slot++)
    if (node->packed[slot]) release_packed(node->packed[slot]);
  free_plain_path(node->plain_path);
  free(node);
}

Status *create_node(const void *op, const void *table, const void *info, void **kernel) {
  Node *node = calloc(1, sizeof *node);
  Status *status = node ? set_up(node, info) : CreateStatus(FAIL, OUT_OF_MEMORY);
  if (status) destroy_node(node);
  else *kernel = node;
  return status;
}
