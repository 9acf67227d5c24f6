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
  qc_frame *frames; /* one for each sample that runs at once */
  uint8_t *scratch;
  void *memory; /* the unpacked weights, each thread's scratch, and each frame's arena */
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
  size_t samples = (size_t)model->samples_at_once;
  size_t inputs = (size_t)model->input_count, outputs = (size_t)model->output_count;
  size_t weight_bytes = round_up(model->unpacked_bytes, ALIGNMENT);
  size_t scratch_bytes = (size_t)instance->threads * model->scratch_bytes;
  size_t bytes = weight_bytes + scratch_bytes + samples * model->arena_bytes;
  uint8_t *weights = reserve(instance, bytes);
  instance->frames = calloc(samples, sizeof(qc_frame) + (inputs + outputs) * sizeof(void *));
  if (!weights || !instance->frames)
    return qc_fail(QC_OUT_OF_RESOURCES, "cannot allocate %zu bytes", bytes);
  for (int i = 0; i < model->layer_count; i++) qc_unpack(&model->layers[i], weights);
  instance->scratch = weights + weight_bytes;
  const void **input_lists = (void *)(instance->frames + samples);
  float **output_lists = (void *)(input_lists + samples * inputs);
  for (size_t i = 0; i < samples; i++)
    instance->frames[i] = (qc_frame){instance->scratch + scratch_bytes + i * model->arena_bytes,
                                     weights, input_lists + i * inputs, output_lists + i * outputs};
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
  free(instance->frames);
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

typedef struct {
  const qc_instance *instance;
  const qc_step *step;
  size_t samples;
} step_job;

static void run_part(const void *context, int part, int parts) {
  const step_job *job = context;
  const qc_step *step = job->step;
  uint8_t *scratch = job->instance->scratch + (size_t)part * job->instance->model->scratch_bytes;
  int32_t begin = (int32_t)((int64_t)step->tasks * part / parts);
  int32_t last = (int32_t)((int64_t)step->tasks * (part + 1) / parts);
  for (int32_t end; begin < last; begin = end) {
    end = job->samples > 1 && last - begin > step->tasks_per_turn ? begin + step->tasks_per_turn : last;
    for (size_t i = 0; i < job->samples; i++)
      step->kernel(&job->instance->frames[i], scratch, begin, end);
  }
}

static void run_steps(qc_instance *instance, const qc_step *first, size_t samples) {
  for (int i = 0; i < instance->model->step_count; i++) {
    const qc_step *step = i ? &instance->model->steps[i] : first;
    for (size_t sample = 0; sample < samples; sample++)
      for (int j = 0; j < step->buffer_count; j++)
        fill_padding(&step->buffers[j], instance->frames[sample].arena);
    step_job job = {instance, step, samples};
    int parts = instance->threads < step->most_threads ? instance->threads : step->most_threads;
    if (parts > 1) qc_pool_run(instance->pool, run_part, &job, parts);
    else run_part(&job, 0, 1);
    if (instance->observer) instance->observer(instance->observer_context, i, instance->frames->arena);
  }
}

/* The inputs are `floats`, or else `pixels`. */
static qc_status run_batch(qc_instance *instance, const float *const *floats, const uint8_t *pixels,
                           float *const *outputs, size_t batch) {
  if (!instance || !(floats || pixels) || !outputs)
    return qc_fail(QC_BAD_ARGUMENT, "qc_run was given a null pointer");
  const qc_model *model = instance->model;
  if (pixels && !model->pixel_step)
    return qc_fail(QC_BAD_ARGUMENT, "this model's input is not one image with known preprocessing; "
                   "if it is an image, build it again with --mean and --std");
  for (int i = 0; floats && i < model->input_count; i++)
    if (!floats[i]) return qc_fail(QC_BAD_ARGUMENT, "input %d is null", i);
  for (int i = 0; i < model->output_count; i++)
    if (!outputs[i]) return qc_fail(QC_BAD_ARGUMENT, "output %d is null", i);

  qc_status status = start_threads(instance); /* again, in the child of a fork */
  for (size_t sample = 0, ready = 0; sample < batch && status == QC_OK; sample++) {
    const qc_frame *frame = &instance->frames[ready++];
    for (int i = 0; i < model->input_count; i++) {
      size_t start = sample * model->inputs[i].size;
      frame->inputs[i] = floats ? (const void *)(floats[i] + start) : (const void *)(pixels + start);
    }
    for (int i = 0; i < model->output_count; i++)
      frame->outputs[i] = outputs[i] + sample * model->outputs[i].size;
    if (ready == (size_t)model->samples_at_once || sample + 1 == batch) {
      run_steps(instance, floats ? model->steps : model->pixel_step, ready);
      ready = 0;
    }
  }
  return status;
}

qc_status qc_run(qc_instance *instance, const float *const *inputs, float *const *outputs,
                 size_t batch) {
  return run_batch(instance, inputs, NULL, outputs, batch);
}

qc_status qc_run_pixels(qc_instance *instance, const uint8_t *pixels, float *const *outputs,
                        size_t batch) {
  return run_batch(instance, NULL, pixels, outputs, batch);
}
