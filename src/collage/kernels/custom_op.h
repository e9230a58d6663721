// What the custom op shares with routines. A routine takes a kernel's place where another library
// does the work: it keeps state for each node, and starts its own parallel loops.

#include <stddef.h>
#include <stdint.h>

enum { MAX_RANK = 8, MAX_INPUTS = 32, MAX_OUTPUTS = 16 };  // as in abi.py

typedef struct { int64_t rank, sizes[MAX_RANK]; } Shape;

// The host's threads, for the length of one call. `run` returns when all tasks are done.
typedef struct {
  void *context;
  void (*run)(void *context, void (*task)(void *data, size_t number), size_t tasks, void *data);
} Threads;

typedef struct {
  void *(*create)(void);  // a node's state, which calls share side by side; NULL without memory
  void (*destroy)(void *state);
  // Gives the output's shape, or returns 0 to decline the call.
  int (*shape)(void *const *tensors, const Shape *inputs, Shape *output);
  // The output follows the inputs in both lists. Returns what went wrong, or NULL.
  const char *(*run)(void *state, void *const *tensors, const Shape *shapes, const Threads *);
} Routine;
