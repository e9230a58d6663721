// Arithmetic on denormal numbers can take a hundred times as long. A thread takes them for zero
// between these two calls, and is then in the mode that it had.

#include <stdint.h>

#if defined __x86_64__
static inline uint64_t flush_denormals(void) {
  uint32_t mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode | 0x8040);  // results, and operands
  return mode;
}
static inline void restore_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#else  // Arm's cores compute with them at full speed.
static inline uint64_t flush_denormals(void) { return 0; }
static inline void restore_mode(uint64_t mode) {}
#endif
