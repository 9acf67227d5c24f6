/* What a generated driver tells the runtime. It is private to one build. */
#ifndef QCOMPILE_PROGRAM_H
#define QCOMPILE_PROGRAM_H

#include <stdint.h>

#include "qcompile.h"

/* The memory that one sample's kernels work on. */
typedef struct {
  uint8_t *arena;
  uint8_t *weights; /* those that were made at load */
  const void **inputs;
  float **outputs;
  int32_t *bad_inputs; /* a flag for each, which a kernel sets if it reads a NaN or an infinity */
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

/* An array of few distinct elements, as a stream of entries. An entry is an index into the palette,
   of `bits` bits, and above it a gap of `gap_bits` bits: how many `common` indices precede it. */
typedef struct {
  const uint8_t *stream;
  const void *palette;
  const uint8_t *lengths; /* if not NULL, an entry takes only so many of its bits: a prefix code */
  size_t count;
  uint32_t element_bytes, bits, gap_bits, common;
} qc_compressed;

/* Makes one layer's weights at load. Weights that need no making are used in place instead. */
typedef struct {
  qc_compressed stored; /* its count is 0 if there is nothing to expand */
  size_t offset;        /* of the result, in the frame's weights */
  /* If not NULL, this writes the result, and what is stored is first expanded into the arena. */
  qc_kernel *kernel;
} qc_setup;

typedef struct {
  const char *name;
  unsigned probe[5];
} qc_feature;

/* A detector's pyramid level, whose outputs are its scores and then its boxes' offsets. */
typedef struct {
  int stride, anchors;
  const float *sizes; /* each anchor's width and height */
} qc_level;

/* How a photo is brought to the input's size: its middle, all of it, or all of it in a frame. */
typedef enum { QC_CROP, QC_STRETCH, QC_LETTERBOX } qc_fit;

/* Two static libraries in one program share the first one's runtime, so this rises with every
   change to these structures. */
#define QC_PROGRAM_VERSION 3

struct qc_model {
  int version;
  const char *target;
  const qc_feature *features; /* that the CPU must have; the last has no name */
  int input_count, output_count, step_count, setup_count;
  const qc_tensor *inputs, *outputs;
  const qc_step *steps;
  const qc_step *pixel_step; /* the first step for qc_run_pixels, or NULL */
  qc_fit fit;
  double centre; /* the share of the largest middle that a crop keeps */
  const qc_setup *setups;
  int samples_at_once; /* each has an arena of its own */
  size_t arena_bytes, scratch_bytes, made_weight_bytes;
  size_t setup_bytes; /* the most that a setup expands into the arena */
  int class_count, level_count;
  const char *const *class_names;
  const qc_level *levels;
};

/* Called after each step; the `run` program profiles and traces with it. */
typedef void qc_observer(void *context, int step, const uint8_t *arena);
QC_API void qc_observe(qc_instance *instance, qc_observer *observer, void *context);

#endif
