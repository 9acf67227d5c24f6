#include "cpu.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { OSXSAVE_BIT = 27, YMM_STATE = 0x06, ZMM_STATE = 0xE6 };

static const struct {
  const char *name;
  unsigned leaf, subleaf, reg, bit;
  unsigned state; /* the registers that the operating system must save */
} features[] = {
    {"ssse3", 1, 0, ECX, 9, 0},
    {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},
    {"popcnt", 1, 0, ECX, 23, 0},
    {"fma", 1, 0, ECX, 12, YMM_STATE},
    {"avx2", 7, 0, EBX, 5, YMM_STATE},
    {"avxvnni", 7, 1, EAX, 4, YMM_STATE},
    {"avx512f", 7, 0, EBX, 16, ZMM_STATE},
    {"avx512dq", 7, 0, EBX, 17, ZMM_STATE},
    {"avx512bw", 7, 0, EBX, 30, ZMM_STATE},
    {"avx512vl", 7, 0, EBX, 31, ZMM_STATE},
    {"avx512vnni", 7, 0, ECX, 11, ZMM_STATE},
    {"avx512vpopcntdq", 7, 0, ECX, 14, ZMM_STATE},
};

static unsigned saved_state(void) {
  unsigned regs[4] = {0}, low = 0, high;
  __get_cpuid(1, &regs[EAX], &regs[EBX], &regs[ECX], &regs[EDX]);
  if (regs[ECX] >> OSXSAVE_BIT & 1) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool qc_cpu_has(const char *feature) {
  for (size_t i = 0; i < sizeof features / sizeof *features; i++) {
    if (strcmp(features[i].name, feature) != 0) continue;
    unsigned regs[4] = {0};
    __get_cpuid_count(features[i].leaf, features[i].subleaf, &regs[EAX], &regs[EBX], &regs[ECX],
                      &regs[EDX]);
    return (regs[features[i].reg] >> features[i].bit & 1) &&
           (saved_state() & features[i].state) == features[i].state;
  }
  return false;
}

#else
#include <sys/auxv.h>

static const struct {
  const char *name;
  unsigned bit; /* of AT_HWCAP */
} features[] = {
#if defined(__aarch64__)
    {"neon", 1},
    {"dotprod", 20},
#else
    {"neon", 12},
#endif
};

bool qc_cpu_has(const char *feature) {
  for (size_t i = 0; i < sizeof features / sizeof *features; i++)
    if (strcmp(features[i].name, feature) == 0) return getauxval(AT_HWCAP) >> features[i].bit & 1;
  return false;
}
#endif
