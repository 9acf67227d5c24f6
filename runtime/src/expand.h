#ifndef QCOMPILE_EXPAND_H
#define QCOMPILE_EXPAND_H

#include "program.h"

/* Writes the array that `from` stands for. */
void qc_expand(const qc_compressed *from, void *to);

#endif
