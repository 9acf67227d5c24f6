/* What a generated driver tells the runtime. It is private to one build. */
#ifndef QCOMPILE_PROGRAM_H
#define QCOMPILE_PROGRAM_H

#include <stdint.h>

#include "qcompile.h"

/* The memory that one sample's kernels work on. */
typedef struct {
  uint8_t *arena;
  const uint8_t *weights;
  const void **inputs;
  float **outputs;
} qc_frame;

/* Runs tasks [begin, end) of a step. No other thread uses `scratch` meanwhile. */
#define QC_KERNEL_PARAMETERS const qc_frame *frame, uint8_t *scratch, int32_t begin, int32_t end
typedef void qc_kernel(QC_KERNEL_PARAMETERS);

/* A tensor in the arena: rows of `row_bytes`, whose outer `top`, `bottom`, `left` and `right` are
   padding. The arena is reused, so the padding is set to `fill` whenever the tensor is written. */
typedef struct {
  size_t offset, rows, row_bytes;
  size_t top, bottom; /* in rows */
  size_t left, right; /* in bytes */
  uint8_t fill;
} qc_buffer;

typedef struct {
  qc_kernel *kernel;
  int32_t tasks;
  int32_t tasks_per_turn; /* that share weights, which each sample then finds in cache */
  int32_t most_threads;   /* more would cost more than they save */
  int32_t buffer_count;
  const qc_buffer *buffers; /* those that it writes */
} qc_step;

typedef enum { QC_FLOAT32, QC_INT32, QC_INT16, QC_INT8, QC_WORDS, QC_NIBBLES } qc_weight_form;

/* A layer's weights are stored as [output][tap][input], and unpacked for its kernel as
   [block][tap][step][plane][lane][unit]: `width` outputs to a block, `unit` inputs to a step. In
   the two bit forms, a unit is the bits of one word or byte.

   Quantized weights are a stream of entries: an index of `bits` bits and, above it, a gap of
   `gap_bits` bits that counts the `common` indices before it. */
typedef struct {
  const void *stored;    /* floats, or else a stream of indices into `table` */
  const int16_t *table;  /* a level; in the bit forms, one bit for each plane */
  const int32_t *starts; /* each block's first step; NULL unless the layer has groups */
  const float *mix;      /* if not NULL, each column of the window as a sum of the stored ones */
  size_t offset;         /* of the result, in the unpacked weights */
  qc_weight_form form;
  int32_t bits, gap_bits, common;
  int32_t table_stride; /* 0 if all outputs share the table */
  int32_t outputs, outputs_per_group, taps, rows, stored_columns, inputs;
  int32_t width, unit, steps, planes;
  /* If not 0, the bytes in a step. The weights are then followed by a row of 1 + taps * steps
     int32 for each block: how many of its steps are not all zero, and their numbers. */
  int32_t listed_step_bytes;
} qc_layer;

/* A detector's pyramid level, whose outputs are its scores and then its boxes' offsets. */
typedef struct {
  int stride, anchors;
  const float *sizes; /* each anchor's width and height */
} qc_level;

/* Two static libraries in one program share the first one's runtime, so this rises with every
   change to these structures. */
#define QC_PROGRAM_VERSION 1

struct qc_model {
  int version;
  const char *target;
  const char *const *features; /* that the CPU must have; ends with NULL */
  int input_count, output_count, step_count, layer_count;
  const qc_tensor *inputs, *outputs;
  const qc_step *steps;
  const qc_step *pixel_step; /* the first step for qc_run_pixels, or NULL */
  const qc_layer *layers;
  int samples_at_once; /* each has an arena of its own */
  size_t arena_bytes, scratch_bytes, unpacked_bytes;
  int class_count, level_count;
  const char *const *class_names;
  const qc_level *levels;
};

/* Called after each step; the `run` program profiles and traces with it. */
typedef void qc_observer(void *context, int step, const uint8_t *arena);
QC_API void qc_observe(qc_instance *instance, qc_observer *observer, void *context);

#endif
