#ifndef QCOMPILE_CPU_H
#define QCOMPILE_CPU_H

#include <stdbool.h>

#include "program.h"

/* Whether the CPU and the operating system support a feature. */
bool qc_cpu_has(const qc_feature *feature);

#endif
