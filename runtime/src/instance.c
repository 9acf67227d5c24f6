/* Creates an instance, and walks a model's steps. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cpu.h"
#include "error.h"
#include "pool.h"
#include "program.h"
#include "unpack.h"

enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };

struct qc_instance {
  const qc_model *model;
  int threads;
  qc_pool *pool;
  qc_frame frame;
  void *memory; /* the unpacked weights, then the arena */
  size_t memory_bytes;
  qc_observer *observer;
  void *observer_context;
};

static size_t round_up(size_t size, size_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

/* Zeroed memory. Huge pages, where they are granted, spare the kernels most TLB misses. */
static uint8_t *reserve(qc_instance *instance, size_t bytes) {
  void *memory = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return NULL;
  instance->memory = memory;
  instance->memory_bytes = bytes + HUGE_PAGE;
  uint8_t *start = (uint8_t *)round_up((size_t)memory, HUGE_PAGE);
  madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

static qc_status start_threads(qc_instance *instance) {
  if (instance->threads == 1 || qc_pool_is_alive(instance->pool)) return QC_OK;
  qc_pool_destroy(instance->pool);
  instance->pool = qc_pool_create(instance->threads - 1);
  if (instance->pool) return QC_OK;
  return qc_fail(QC_OUT_OF_RESOURCES, "cannot start %d threads", instance->threads);
}

static qc_status allocate(qc_instance *instance) {
  const qc_model *model = instance->model;
  size_t weight_bytes = round_up(model->unpacked_bytes, ALIGNMENT);
  size_t bytes = weight_bytes + model->arena_bytes;
  uint8_t *weights = reserve(instance, bytes);
  qc_frame *frame = &instance->frame;
  frame->inputs = calloc((size_t)model->input_count, sizeof *frame->inputs);
  frame->outputs = calloc((size_t)model->output_count, sizeof *frame->outputs);
  if (!weights || !frame->inputs || !frame->outputs)
    return qc_fail(QC_OUT_OF_RESOURCES, "cannot allocate %zu bytes", bytes);
  for (int i = 0; i < model->layer_count; i++) qc_unpack(&model->layers[i], weights);
  frame->weights = weights;
  frame->arena = weights + weight_bytes;
  return QC_OK;
}

qc_status qc_create(const qc_model *model, int threads, qc_instance **result) {
  if (result) *result = NULL;
  if (!model || !result) return qc_fail(QC_BAD_ARGUMENT, "qc_create was given a null pointer");
  if (model->version != QC_PROGRAM_VERSION)
    return qc_fail(QC_BAD_ARGUMENT, "this model and its runtime come from different releases");
  if (threads < 1 || threads > QC_MAX_THREADS)
    return qc_fail(QC_BAD_ARGUMENT, "threads must be 1 to %d, not %d", QC_MAX_THREADS, threads);
  for (const char *const *feature = model->features; *feature; feature++)
    if (!qc_cpu_has(*feature))
      return qc_fail(QC_UNSUPPORTED_CPU, "this CPU lacks %s, which a build for %s needs", *feature,
                  model->target);

  qc_instance *instance = calloc(1, sizeof *instance);
  if (!instance) return qc_fail(QC_OUT_OF_RESOURCES, "cannot allocate an instance");
  instance->model = model;
  instance->threads = threads;
  qc_status status = allocate(instance);
  if (status == QC_OK) status = start_threads(instance);
  if (status == QC_OK) *result = instance;
  else qc_destroy(instance);
  return status;
}

void qc_destroy(qc_instance *instance) {
  if (!instance) return;
  qc_pool_destroy(instance->pool);
  if (instance->memory) munmap(instance->memory, instance->memory_bytes);
  free(instance->frame.inputs);
  free(instance->frame.outputs);
  free(instance);
}

void qc_observe(qc_instance *instance, qc_observer *observer, void *context) {
  instance->observer = observer;
  instance->observer_context = context;
}

/* One row's right padding and the next row's left are neighbours, and are filled together. */
static void fill_padding(const qc_buffer *buffer, uint8_t *arena) {
  if (buffer->top + buffer->bottom + buffer->left + buffer->right == 0) return;
  uint8_t *start = arena + buffer->offset;
  size_t done = 0;
  for (size_t row = buffer->top; row < buffer->rows - buffer->bottom; row++) {
    memset(start + done, buffer->fill, row * buffer->row_bytes + buffer->left - done);
    done = (row + 1) * buffer->row_bytes - buffer->right;
  }
  memset(start + done, buffer->fill, buffer->rows * buffer->row_bytes - done);
}

static void run_sample(qc_instance *instance) {
  const qc_frame *frame = &instance->frame;
  for (int i = 0; i < instance->model->step_count; i++) {
    const qc_step *step = &instance->model->steps[i];
    for (int j = 0; j < step->buffer_count; j++) fill_padding(&step->buffers[j], frame->arena);
    int parts = instance->threads < step->most_threads ? instance->threads : step->most_threads;
    if (parts > 1) qc_pool_run(instance->pool, step, frame, parts);
    else step->kernel(frame, 0, step->tasks);
    if (instance->observer) instance->observer(instance->observer_context, i, frame->arena);
  }
}

qc_status qc_run(qc_instance *instance, const float *const *inputs, float *const *outputs,
                 size_t batch) {
  if (!instance || !inputs || !outputs)
    return qc_fail(QC_BAD_ARGUMENT, "qc_run was given a null pointer");
  const qc_model *model = instance->model;
  qc_status status = start_threads(instance); /* again, in the child of a fork */
  for (size_t sample = 0; sample < batch && status == QC_OK; sample++) {
    for (int i = 0; i < model->input_count; i++) {
      if (!inputs[i]) return qc_fail(QC_BAD_ARGUMENT, "input %d is null", i);
      instance->frame.inputs[i] = inputs[i] + sample * model->inputs[i].size;
    }
    for (int i = 0; i < model->output_count; i++) {
      if (!outputs[i]) return qc_fail(QC_BAD_ARGUMENT, "output %d is null", i);
      instance->frame.outputs[i] = outputs[i] + sample * model->outputs[i].size;
    }
    run_sample(instance);
  }
  return status;
}
