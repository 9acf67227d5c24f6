/* Runs a batch through a model's steps. */
#include "bytes.h"
#include "error.h"
#include "instance.h"

/* Fills the padding of one of `parts` shares of a buffer's rows. The thread that is about to write
   those rows does it, so that their cache lines need not change hands. */
static void fill_padding(const qc_buffer *buffer, uint8_t *arena, size_t part, size_t parts) {
  if (buffer->top + buffer->bottom + buffer->left + buffer->right == 0) return;
  uint8_t *start = arena + buffer->offset;
  size_t first = buffer->rows * part / parts, stop = buffer->rows * (part + 1) / parts;
  size_t done = first * buffer->row_bytes;
  /* One row's right padding and the next row's left are neighbours, and are filled together. */
  for (size_t row = first < buffer->top ? buffer->top : first;
       row < stop && row < buffer->rows - buffer->bottom; row++) {
    qc_fill(start + done, buffer->fill, row * buffer->row_bytes + buffer->left - done);
    done = (row + 1) * buffer->row_bytes - buffer->right;
  }
  qc_fill(start + done, buffer->fill, stop * buffer->row_bytes - done);
}

/* A buffer that is all padding has bits that its kernel leaves, among those that it writes. */
static void fill_buffers(const qc_instance *instance, const qc_step *step, size_t samples,
                         bool all_padding, int part, int parts) {
  for (const qc_buffer *b = step->buffers; b < step->buffers + step->buffer_count; b++)
    for (size_t i = 0; i < samples && (b->top == b->rows) == all_padding; i++)
      fill_padding(b, instance->frames[i].arena, (size_t)part, (size_t)parts);
}

typedef struct {
  const qc_instance *instance;
  const qc_step *step;
  size_t samples;
} step_job;

static void run_part(const void *context, int part, int parts) {
  const step_job *job = context;
  const qc_step *step = job->step;
  fill_buffers(job->instance, step, job->samples, false, part, parts);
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
    fill_buffers(instance, step, samples, true, 0, 1);
    step_job job = {instance, step, samples};
    int parts = instance->threads < step->most_threads ? instance->threads : step->most_threads;
    if (parts > 1) qc_pool_run(&instance->pool, run_part, &job, parts);
    else run_part(&job, 0, 1);
    if (instance->observer) instance->observer(instance->observer_context, i, instance->frames->arena);
  }
}

/* Refuses the `samples` that have just run, from number `first`, if a kernel flagged an input. */
static qc_status check_inputs(qc_instance *instance, size_t first, size_t samples) {
  for (size_t sample = 0; sample < samples; sample++)
    for (int i = 0; i < instance->model->input_count; i++)
      if (instance->frames[sample].bad_inputs[i])
        return qc_fail(QC_BAD_ARGUMENT, "input %d holds a value that is not finite, in sample %zu",
                       i, first + sample);
  return QC_OK;
}

/* The inputs are `floats`, or else `pixels`. */
static qc_status run_batch(qc_instance *instance, const float *const *floats, const uint8_t *pixels,
                           float *const *outputs, size_t batch) {
  if (!instance || !(floats || pixels) || !outputs)
    return qc_fail(QC_BAD_ARGUMENT, "qc_run was given a null pointer");
  const qc_model *model = instance->model;
  if (pixels && !model->pixel_step) return qc_fail_for_pixels();
  for (int i = 0; floats && i < model->input_count; i++)
    if (!floats[i]) return qc_fail(QC_BAD_ARGUMENT, "input %d is null", i);
  for (int i = 0; i < model->output_count; i++)
    if (!outputs[i]) return qc_fail(QC_BAD_ARGUMENT, "output %d is null", i);

  qc_status status = qc_start_threads(instance); /* again, in the child of a fork */
  for (size_t sample = 0, ready = 0; sample < batch && status == QC_OK; sample++) {
    const qc_frame *frame = &instance->frames[ready++];
    for (int i = 0; i < model->input_count; i++) {
      size_t start = sample * model->inputs[i].size;
      frame->inputs[i] = floats ? (const void *)(floats[i] + start) : (const void *)(pixels + start);
      frame->bad_inputs[i] = 0;
    }
    for (int i = 0; i < model->output_count; i++)
      frame->outputs[i] = outputs[i] + sample * model->outputs[i].size;
    if (ready == (size_t)model->samples_at_once || sample + 1 == batch) {
      run_steps(instance, floats ? model->steps : model->pixel_step, ready);
      status = check_inputs(instance, sample + 1 - ready, ready);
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
