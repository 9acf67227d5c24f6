/* What every program that runs a build shares: the order of its tensors, and the trace's format. */
#ifndef QCOMPILE_TRACING_H
#define QCOMPILE_TRACING_H

#include "program.h"

const qc_model *QC_MODEL(void);

/* The inputs, and then the outputs. */
static inline const qc_tensor *tensor(const qc_model *model, int index) {
  return index < model->input_count ? qc_input(model, index)
                                    : qc_output(model, index - model->input_count);
}

static void write_trace(void *context, const uint8_t *bytes, size_t count);

/* An observer that writes out each buffer of each step. */
static void trace_step(void *context, int index, const uint8_t *arena) {
  const qc_step *step = &QC_MODEL()->steps[index];
  for (const qc_buffer *b = step->buffers; b < step->buffers + step->buffer_count; b++)
    write_trace(context, arena + b->offset, b->rows * b->row_bytes);
}

#endif
