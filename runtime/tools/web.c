/* What model.mjs calls in a WebAssembly build, besides the C API. */
#include "tracing.h"

#define EXPORT(name) __attribute__((export_name(#name))) name

__attribute__((import_module("host"), import_name("trace"))) void host_trace(const uint8_t *, size_t);

static void write_trace(void *context, const uint8_t *bytes, size_t count) { host_trace(bytes, count); }

const qc_model *EXPORT(get_model)(void) { return QC_MODEL(); }

/* Each task fits its photos in its own way. */
qc_fit EXPORT(get_fit)(void) { return QC_MODEL()->fit; }

int EXPORT(takes_pixels)(void) { return QC_MODEL()->pixel_step != NULL; }

void EXPORT(start_tracing)(qc_instance *instance) { qc_observe(instance, trace_step, NULL); }
