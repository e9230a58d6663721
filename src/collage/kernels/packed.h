// The weights that were packed at load. Nodes and sessions that would pack the same share them.

#include <stddef.h>
#include <stdint.h>

// What has this key. If nothing has, new memory that `fill` writes. NULL without memory, or if
// `fill` returns 0.
void *acquire_packed(int64_t key, size_t bytes, int (*fill)(void *packed, void *data), void *data);

void release_packed(void *packed);

// Lets the system take back the pages of weights that no call will read. They stay readable.
void retire_pages(const void *start, size_t bytes);
