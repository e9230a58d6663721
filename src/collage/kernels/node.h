// What `node.c` does for the custom op, and the table of code that it needs for that.

#include "ort_api.h"

// With shared bytes, a further task runs after all others. Their address follows the outputs'.
typedef struct {
  int64_t tasks, scratch_bytes, flushes_denormals, shared_bytes;
  Shape outputs[MAX_OUTPUTS];
} Launch;

// The tag says what an earlier task of the same call left in the thread's scratch memory.
typedef struct { int64_t declined, tag; } State;

// With a task of -1 a kernel only fills in the launch.
typedef int Kernel(void **tensors, const Shape *inputs, Launch *launch, State *state,
                   void *scratch, int64_t task);

typedef struct { Kernel *kernel; const Routine *routine; } Code;  // one of the two

extern const Code KERNELS[];
extern const int64_t KERNEL_COUNT;

Status *create_node(const void *op, const void *table, const void *info, void **node);
Status *compute_node(void *node, void *context);
void destroy_node(void *node);
