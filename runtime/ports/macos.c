/* The memory and the CPU's features on macOS. */
#include <sys/mman.h>
#include <sys/sysctl.h>

#include "port.h"

void *qc_port_reserve(size_t bytes) {
  void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  return mapped == MAP_FAILED ? NULL : mapped;
}

void qc_port_release(void *memory, size_t bytes) { munmap(memory, bytes); }

static bool has(const char *feature) {
  int answer = 0;
  size_t size = sizeof answer;
  return sysctlbyname(feature, &answer, &size, NULL, 0) == 0 && answer;
}

/* Every Mac with an ARM CPU has NEON and dot products. */
unsigned long qc_port_capabilities(unsigned word) {
  return word ? QC_I8MM * has("hw.optional.arm.FEAT_I8MM") : QC_NEON | QC_DOT_PRODUCTS;
}
