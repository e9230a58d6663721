#include "packed.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LINE = 64, HUGE_PAGE = 2 << 20, CHUNK = 32 << 20, PAGE_OUT = 21 };  // Older headers lack MADV_PAGEOUT.

// Layers lie one behind the other, so that small ones are in huge pages too.
typedef struct { char *start; size_t bytes, used; int64_t entries; } Chunk;

typedef struct Entry {
  struct Entry *next;
  int64_t key, users;
  Chunk *chunk;
  void *packed;
} Entry;

static Entry *entries;
static Chunk *open_chunk;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

// A child must not inherit the lock from a thread that it does not have.
__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(lock, unlock, unlock); }

// Mapped, so that all of it goes back to the system. Huge pages spare the TLB while weights stream.
static Chunk *map(size_t bytes) {
  bytes = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  Chunk *chunk = malloc(sizeof *chunk);
  char *raw = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (!chunk || raw == MAP_FAILED) {
    if (raw != MAP_FAILED) munmap(raw, bytes + HUGE_PAGE);
    free(chunk);
    return NULL;
  }
  size_t skipped = -(uintptr_t)raw % HUGE_PAGE;
  if (skipped) munmap(raw, skipped);
  munmap(raw + skipped + bytes, HUGE_PAGE - skipped);
  madvise(raw + skipped, bytes, MADV_HUGEPAGE);
  *chunk = (Chunk){.start = raw + skipped, .bytes = bytes};
  return chunk;
}

static int place(Entry *entry, size_t bytes) {
  bytes = bytes / LINE * LINE + LINE;  // never none, as an entry is known by its address
  Chunk *chunk = open_chunk;
  if (!chunk || chunk->used + bytes > chunk->bytes) chunk = map(bytes > CHUNK ? bytes : CHUNK);
  if (!chunk) return 0;
  if (bytes < CHUNK) open_chunk = chunk;
  entry->chunk = chunk;
  entry->packed = chunk->start + chunk->used;
  chunk->used += bytes;
  chunk->entries++;
  return 1;
}

static void discard(Entry *entry) {
  Chunk *chunk = entry->chunk;
  free(entry);
  if (!chunk || --chunk->entries) return;
  if (chunk == open_chunk) open_chunk = NULL;
  munmap(chunk->start, chunk->bytes);
  free(chunk);
}

void *acquire_packed(int64_t key, size_t bytes, int (*fill)(void *packed, void *data), void *data) {
  lock();
  Entry *entry = entries;
  while (entry && entry->key != key) entry = entry->next;
  if (!entry && (entry = malloc(sizeof *entry))) {
    *entry = (Entry){.next = entries, .key = key};
    if (place(entry, bytes) && fill(entry->packed, data)) {
      entries = entry;
    } else {
      discard(entry);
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
    discard(entry);
  }
  unlock();
}

void retire_pages(const void *start, size_t bytes) {
  size_t page = getpagesize(), skipped = -(uintptr_t)start % page;
  if (bytes >= skipped + page) madvise((char *)start + skipped, (bytes - skipped) / page * page, PAGE_OUT);
}
