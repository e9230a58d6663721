#include <stddef.h>

// Reads each cache line, and asks for them a page ahead.
long read_lines(const long *words, size_t count) {
  long sum = 0;
  for (size_t i = 0; i < count; i += 8) {
    __builtin_prefetch(words + i + 512);
    sum += words[i];
  }
  return sum;
}
