#ifndef QCOMPILE_ERROR_H
#define QCOMPILE_ERROR_H

#include "qcompile.h"

enum { QC_ERROR_BYTES = 128 };

/* Sets this thread's last error, and returns `status`. The format may hold %s, %d and %zu. */
__attribute__((format(printf, 2, 3))) qc_status qc_fail(qc_status status, const char *format, ...);

/* The failure for a model that cannot take pixels. */
qc_status qc_fail_for_pixels(void);

#endif
