/* Fills and copies bytes. Without a C library these are loops, which the compiler leaves alone. */
#ifndef QCOMPILE_BYTES_H
#define QCOMPILE_BYTES_H

#include <stddef.h>
#include <stdint.h>

#if __STDC_HOSTED__ || defined(__wasm_bulk_memory__)
#define qc_fill __builtin_memset
#define qc_copy __builtin_memcpy
#else
static inline void qc_fill(void *to, int value, size_t count) {
  for (uint8_t *byte = to; count--;) *byte++ = (uint8_t)value;
}

static inline void qc_copy(void *to, const void *from, size_t count) {
  for (size_t i = 0; i < count; i++) ((uint8_t *)to)[i] = ((const uint8_t *)from)[i];
}
#endif

#endif
