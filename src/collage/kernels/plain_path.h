// What answers in a kernel's place when it declines a call: the nodes that it stands for, as a
// small model in a session of its own. `bundle/plain_path.py` writes that model.

#include "ort_api.h"

typedef struct PlainPath PlainPath;

// Leaves `path` as it is if the node has none.
Status *read_plain_path(const void *info, PlainPath **path);
Status *run_plain_path(PlainPath *path, void *context);
void free_plain_path(PlainPath *path);
