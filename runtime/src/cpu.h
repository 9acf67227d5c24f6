#ifndef QCOMPILE_CPU_H
#define QCOMPILE_CPU_H

#include <stdbool.h>

/* Whether the CPU and the operating system support a feature, by its name in LLVM. */
bool qc_cpu_has(const char *feature);

#endif
