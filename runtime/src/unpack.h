#ifndef QCOMPILE_UNPACK_H
#define QCOMPILE_UNPACK_H

#include "program.h"

/* Lays a layer's stored weights out as its kernel reads them, in `weights`, which is all zero. */
void qc_unpack(const qc_layer *layer, uint8_t *weights);

#endif
