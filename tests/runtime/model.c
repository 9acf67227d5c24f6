/* A model such as the compiler emits: y[i] = x[i - 1] + x[i + 1], in two steps over a padded buffer. */
#include "program.h"

enum { LENGTH = 64 };

static void copy_in(QC_KERNEL_PARAMETERS) {
  for (int32_t i = begin; i < end; i++) {
    *(volatile float *)scratch = ((const float *)frame->inputs[0])[i];
    ((float *)frame->arena)[i + 1] = *(volatile float *)scratch;
  }
}

static void add_neighbours(QC_KERNEL_PARAMETERS) {
  (void)scratch;
  const float *padded = (const float *)frame->arena;
  for (int32_t i = begin; i < end; i++) frame->outputs[0][i] = padded[i] + padded[i + 2];
}

/* Stands for a later tensor that reuses the arena. */
static void scribble(QC_KERNEL_PARAMETERS) {
  (void)scratch;
  for (int32_t i = begin; i < end; i++) ((float *)frame->arena)[i] = 1e9f;
}

static const qc_buffer padded = {.rows = 1, .row_bytes = (LENGTH + 2) * 4, .left = 4, .right = 4};
static const qc_step steps[] = {{copy_in, LENGTH, 5, 8, 1, &padded},
                                {add_neighbours, LENGTH, LENGTH, 3, 0, &padded},
                                {scribble, LENGTH + 2, 1, 2, 0, &padded}};
static const int shape[] = {1, LENGTH};
static const qc_tensor tensor = {2, shape, LENGTH};
static const qc_feature no_features[] = {{NULL, {0}}};

const qc_model *test_model(void) {
  static const qc_model model = {.version = QC_PROGRAM_VERSION,
                                 .target = "test",
                                 .features = no_features,
                                 .input_count = 1,
                                 .output_count = 1,
                                 .step_count = 3,
                                 .inputs = &tensor,
                                 .outputs = &tensor,
                                 .steps = steps,
                                 .samples_at_once = 2,
                                 .scratch_bytes = 4,
                                 .arena_bytes = (LENGTH + 2) * 4};
  return &model;
}
