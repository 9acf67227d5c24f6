#include "error.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char last_error[256];

qc_status qc_fail(qc_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return status;
}

qc_status qc_fail_for_pixels(void) {
  return qc_fail(QC_BAD_ARGUMENT, "this model's input is not one image with known preprocessing; "
                                  "if it is an image, build it again with --mean and --std");
}

const char *qc_last_error(void) { return last_error; }
