/* A model such as the compiler emits: y[i] = x[i - 1] + x[i + 1], in two steps over a padded buffer. */
#include "program.h"

enum { LENGTH = 64 };

static void copy_in(const qc_frame *frame, int32_t begin, int32_t end) {
  for (int32_t i = begin; i < end; i++) ((float *)frame->arena)[i + 1] = frame->inputs[0][i];
}

static void add_neighbours(const qc_frame *frame, int32_t begin, int32_t end) {
  const float *padded = (const float *)frame->arena;
  for (int32_t i = begin; i < end; i++) frame->outputs[0][i] = padded[i] + padded[i + 2];
}

/* Stands for a later tensor that reuses the arena. */
static void scribble(const qc_frame *frame, int32_t begin, int32_t end) {
  for (int32_t i = begin; i < end; i++) ((float *)frame->arena)[i] = 1e9f;
}

static const qc_buffer padded = {.rows = 1, .row_bytes = (LENGTH + 2) * 4, .left = 4, .right = 4};
static const qc_step steps[] = {{copy_in, LENGTH, 8, 1, &padded},
                                {add_neighbours, LENGTH, 3, 0, &padded},
                                {scribble, LENGTH + 2, 2, 0, &padded}};
static const int shape[] = {1, LENGTH};
static const qc_tensor tensor = {2, shape, LENGTH};
static const char *const no_features[] = {NULL};

const qc_model *test_model(void) {
  static const qc_model model = {.version = QC_PROGRAM_VERSION, .target = "test",
                                 .features = no_features,
                                 .input_count = 1,
                                 .output_count = 1,
                                 .step_count = 3,
                                 .inputs = &tensor,
                                 .outputs = &tensor,
                                 .steps = steps,
                                 .arena_bytes = (LENGTH + 2) * 4};
  return &model;
}
