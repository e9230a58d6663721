#include "small_session.h"

#include <stdlib.h>

enum { FATAL_ONLY = 4, NO_OPTIMISATION = 0 };

// It has no threads and keeps no memory, as every kernel of a model may come to need one.
static Status *open_with(const void *model, size_t bytes, void *options, SmallSession *opened) {
  TRY(SetIntraOpNumThreads(options, 1));
  TRY(DisableCpuMemArena(options));
  TRY(DisableMemPattern(options));
  TRY(SetSessionLogSeverityLevel(options, FATAL_ONLY));
  TRY(SetSessionGraphOptimizationLevel(options, NO_OPTIMISATION));
  TRY(CreateEnv(FATAL_ONLY, "collage", &opened->environment));  // the process's own, once more
  return CreateSessionFromArray(opened->environment, model, bytes, options, &opened->session);
}

Status *open_small_session(const void *model, size_t bytes, SmallSession **result) {
  void *options;
  TRY(CreateSessionOptions(&options));
  SmallSession *opened = calloc(1, sizeof *opened);
  Status *status =
      opened ? open_with(model, bytes, options, opened) : CreateStatus(FAIL, OUT_OF_MEMORY);
  ReleaseSessionOptions(options);
  if (status) close_small_session(opened);
  else *result = opened;
  return status;
}

void close_small_session(SmallSession *opened) {
  if (!opened) return;
  ReleaseSession(opened->session);
  ReleaseEnv(opened->environment);
  free(opened);
}
