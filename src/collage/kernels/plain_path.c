#include "plain_path.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "small_session.h"

enum { MOST_READS = 2 * MAX_INPUTS, NAME_BYTES = 40 };

// How often one was taken. `collage.load` logs that.
__attribute__((visibility("default"))) _Atomic int64_t collage_plain_paths;

struct PlainPath {
  _Atomic(SmallSession *) opened;  // by the first call that needs it
  size_t inputs, outputs, bytes;
  int64_t positions[MOST_READS];  // of its inputs among the node's
  int64_t element_bytes[MAX_OUTPUTS];
  char model[];
};

Status *read_plain_path(const void *info, PlainPath **result) {
  size_t bytes = 0;
  Status *absent = KernelInfoGetAttribute_string(info, "plain_model", NULL, &bytes);
  if (absent) {
    ReleaseStatus(absent);
    return NULL;
  }
  PlainPath *path = *result = malloc(sizeof *path + bytes);
  if (!path) return CreateStatus(FAIL, OUT_OF_MEMORY);
  *path = (PlainPath){.inputs = MOST_READS, .outputs = MAX_OUTPUTS, .bytes = bytes - 1};
  TRY(KernelInfoGetAttribute_string(info, "plain_model", path->model, &bytes));
  TRY(KernelInfoGetAttributeArray_int64(info, "plain_inputs", path->positions, &path->inputs));
  return KernelInfoGetAttributeArray_int64(info, "element_bytes", path->element_bytes,
                                           &path->outputs);
}

void free_plain_path(PlainPath *path) {
  if (path) close_small_session(path->opened);
  free(path);
}

// Calls that race each open one, so that no lock can be held across a fork.
static Status *open_session(PlainPath *path) {
  SmallSession *opened, *none = NULL;
  TRY(open_small_session(path->model, path->bytes, &opened));
  if (!atomic_compare_exchange_strong(&path->opened, &none, opened)) close_small_session(opened);
  return NULL;
}

static Status *copy_result(void *result, size_t bytes, void *context, size_t position) {
  Shape shape;
  void *output, *source, *target;
  TRY(read_tensor(result, &source, &shape));
  if (shape.rank > MAX_RANK) return CreateStatus(FAIL, "A Collage kernel has too many axes.");
  TRY(KernelContext_GetOutput(context, position, shape.sizes, shape.rank, &output));
  TRY(GetTensorMutableData(output, &target));
  for (int64_t axis = 0; axis < shape.rank; axis++) bytes *= shape.sizes[axis];
  if (bytes) memcpy(target, source, bytes);
  return NULL;
}

Status *run_plain_path(PlainPath *path, void *context) {
  if (!path->opened) TRY(open_session(path));
  size_t inputs = path->inputs, count = inputs + path->outputs;
  char texts[MOST_READS + MAX_OUTPUTS][NAME_BYTES];
  const char *names[MOST_READS + MAX_OUTPUTS];
  void *values[MOST_READS + MAX_OUTPUTS] = {0};
  for (size_t i = 0; i < count; i++) {
    snprintf(texts[i], NAME_BYTES, "collage/plain%zu", i);
    names[i] = texts[i];
    if (i < inputs) TRY(KernelContext_GetInput(context, path->positions[i], &values[i]));
  }
  SmallSession *opened = path->opened;
  Status *status =
      Run(opened->session, NULL, names, values, inputs, names + inputs, path->outputs, values + inputs);
  for (size_t i = 0; i < path->outputs; i++) {
    if (!status) status = copy_result(values[inputs + i], path->element_bytes[i], context, i);
    ReleaseValue(values[inputs + i]);
  }
  collage_plain_paths += !status;
  return status;
}
