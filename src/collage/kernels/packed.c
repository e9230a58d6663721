#include "packed.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20, PAGE_OUT = 21 };  // Older headers lack MADV_PAGEOUT.

typedef struct Entry {
  struct Entry *next;
  int64_t key, users;
  size_t bytes;
  void *packed;
} Entry;

static Entry *entries;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

// A child must not inherit the lock from a thread that it does not have.
__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(lock, unlock, unlock); }

// Mapped, so that all of it goes back to the system. Huge pages spare the TLB while weights stream.
static void *map(size_t bytes) {
  size_t page = getpagesize(), slack = bytes >= HUGE_PAGE ? HUGE_PAGE : 0;
  bytes = (bytes + page - 1) / page * page;
  char *raw = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (raw == MAP_FAILED) return NULL;
  if (!slack) return raw;
  size_t skipped = -(uintptr_t)raw % HUGE_PAGE;
  if (skipped) munmap(raw, skipped);
  munmap(raw + skipped + bytes, slack - skipped);
  madvise(raw + skipped, bytes, MADV_HUGEPAGE);
  return raw + skipped;
}

void *acquire_packed(int64_t key, size_t bytes, int (*fill)(void *packed, void *data), void *data) {
  lock();
  Entry *entry = entries;
  while (entry && entry->key != key) entry = entry->next;
  if (!entry && (entry = malloc(sizeof *entry))) {
    *entry = (Entry){.next = entries, .key = key, .bytes = bytes, .packed = map(bytes)};
    if (entry->packed && fill(entry->packed, data)) {
      entries = entry;
    } else {
      if (entry->packed) munmap(entry->packed, bytes);
      free(entry);
      entry = NULL;
    }
  }
  if (entry) entry->users++;
  unlock();
  return entry ? entry->packed : NULL;
}

void release_packed(void *packed) {
  lock();
  Entry **link = &entries;
  while ((*link)->packed != packed) link = &(*link)->next;
  Entry *entry = *link;
  if (!--entry->users) {
    *link = entry->next;
    munmap(packed, entry->bytes);
    free(entry);
  }
  unlock();
}

void retire_pages(const void *start, size_t bytes) {
  size_t page = getpagesize(), skipped = -(uintptr_t)start % page;
  if (bytes >= skipped + page) madvise((char *)start + skipped, (bytes - skipped) / page * page, PAGE_OUT);
}
