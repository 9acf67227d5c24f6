/* Asks the CPU about a feature. The question comes with the model, from its target's file. */
#include "cpu.h"

#include "port.h"

#if defined(__x86_64__)
#include <cpuid.h>

enum { LEAF, SUBLEAF, REGISTER, BIT, SAVED_STATE };
enum { OSXSAVE_BIT = 27 };

/* Which registers the operating system saves when it switches threads. */
static unsigned saved_state(void) {
  unsigned eax, ebx, ecx = 0, edx, low = 0, high;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  if (ecx >> OSXSAVE_BIT & 1) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool qc_cpu_has(const qc_feature *feature) {
  const unsigned *probe = feature->probe;
  unsigned answer[4] = {0};
  __get_cpuid_count(probe[LEAF], probe[SUBLEAF], answer, answer + 1, answer + 2, answer + 3);
  return (answer[probe[REGISTER]] >> probe[BIT] & 1) &&
         (saved_state() & probe[SAVED_STATE]) == probe[SAVED_STATE];
}

#else
enum { WORD, BIT };

bool qc_cpu_has(const qc_feature *feature) {
  return qc_port_capabilities(feature->probe[WORD]) >> feature->probe[BIT] & 1;
}
#endif
