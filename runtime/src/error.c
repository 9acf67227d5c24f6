#include "error.h"

#include <stdarg.h>

#if __STDC_HOSTED__
static _Thread_local char last_error[QC_ERROR_BYTES];
#else
static char last_error[QC_ERROR_BYTES];
#endif

static void append(size_t *length, char letter) {
  if (*length + 1 < QC_ERROR_BYTES) last_error[(*length)++] = letter;
}

static void append_number(size_t *length, size_t number) {
  size_t unit = 1;
  while (number / unit >= 10) unit *= 10;
  for (; unit; unit /= 10) append(length, (char)('0' + number / unit % 10));
}

/* It formats for itself, since a microcontroller has no vsnprintf. */
qc_status qc_fail(qc_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  size_t length = 0;
  for (; *format; format++) {
    if (*format != '%') {
      append(&length, *format);
    } else if (*++format == 's') {
      for (const char *text = va_arg(arguments, const char *); *text; text++) append(&length, *text);
    } else if (*format == 'd') {
      int number = va_arg(arguments, int);
      if (number < 0) append(&length, '-');
      append_number(&length, number < 0 ? -(size_t)number : (size_t)number);
    } else {
      append_number(&length, va_arg(arguments, size_t));
      format++;
    }
  }
  last_error[length] = 0;
  va_end(arguments);
  return status;
}

qc_status qc_fail_for_pixels(void) {
  return qc_fail(QC_BAD_ARGUMENT, "this model's input is not one image with known preprocessing; "
                                  "if it is an image, build it again with --mean and --std");
}

const char *qc_last_error(void) { return last_error; }
