// A session of the host's inside the library, for a small model.

#pragma once

#include "ort_api.h"

typedef struct { void *environment, *session; } SmallSession;

Status *open_small_session(const void *model, size_t bytes, SmallSession **result);
void close_small_session(SmallSession *opened);
