/* Creates an instance: checks the CPU, divides its memory, and makes its weights. */
#include "instance.h"

#include "bytes.h"
#include "cpu.h"
#include "error.h"
#include "expand.h"

enum { ALIGNMENT = __STDC_HOSTED__ ? 64 : 16 }; /* a cache line, where there are caches */

/* Where each part of an instance's memory starts, in bytes. */
typedef struct {
  size_t workers, frames, inputs, outputs, bad_inputs, weights, scratch, arenas, end;
} memory_map;

static size_t take(size_t *end, size_t bytes) {
  size_t start = *end;
  *end += (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  return start;
}

static memory_map map_memory(const qc_model *model, int threads) {
  size_t samples = (size_t)model->samples_at_once, arenas = samples * model->arena_bytes;
  size_t inputs = (size_t)model->input_count, outputs = (size_t)model->output_count;
  memory_map map = {0};
  take(&map.end, sizeof(qc_instance));
  map.workers = take(&map.end, (size_t)(threads - 1) * sizeof(qc_port_thread));
  map.frames = take(&map.end, samples * sizeof(qc_frame));
  map.inputs = take(&map.end, samples * inputs * sizeof(void *));
  map.outputs = take(&map.end, samples * outputs * sizeof(void *));
  map.bad_inputs = take(&map.end, samples * inputs * sizeof(int32_t));
  map.weights = take(&map.end, model->made_weight_bytes);
  map.scratch = take(&map.end, (size_t)threads * model->scratch_bytes);
  map.arenas = take(&map.end, arenas > model->setup_bytes ? arenas : model->setup_bytes);
  return map;
}

static bool is_thread_count(int threads) { return threads >= 1 && threads <= QC_POOL_MOST_THREADS; }

size_t qc_memory_bytes(const qc_model *model, int threads) {
  return model && is_thread_count(threads) ? map_memory(model, threads).end + ALIGNMENT - 1 : 0;
}

static qc_status check(const qc_model *model, int threads, qc_instance **result) {
  if (result) *result = NULL;
  if (!model || !result) return qc_fail(QC_BAD_ARGUMENT, "qc_create was given a null pointer");
  if (model->version != QC_PROGRAM_VERSION)
    return qc_fail(QC_BAD_ARGUMENT, "this model and its runtime come from different releases");
  if (!is_thread_count(threads))
    return qc_fail(QC_BAD_ARGUMENT, "threads must be 1 to %d, not %d", QC_POOL_MOST_THREADS, threads);
  for (const qc_feature *feature = model->features; feature->name; feature++)
    if (!qc_cpu_has(feature))
      return qc_fail(QC_UNSUPPORTED_CPU, "this CPU lacks %s, which a build for %s needs",
                     feature->name, model->target);
  return QC_OK;
}

static void make_weights(const qc_model *model, const qc_frame *frame) {
  for (int i = 0; i < model->setup_count; i++) {
    const qc_setup *setup = &model->setups[i];
    qc_expand(&setup->stored, setup->kernel ? frame->arena : frame->weights + setup->offset);
    if (setup->kernel) setup->kernel(frame, NULL, 0, 1);
  }
}

qc_status qc_start_threads(qc_instance *instance) {
  if (instance->threads == 1 || qc_pool_is_alive(&instance->pool)) return QC_OK;
  if (qc_pool_start(&instance->pool, instance->workers, instance->threads - 1)) return QC_OK;
  return qc_fail(QC_OUT_OF_RESOURCES, "cannot start %d threads", instance->threads);
}

/* `memory` is aligned, and large enough. */
static qc_status create(const qc_model *model, int threads, uint8_t *memory, size_t reserved_bytes,
                        qc_instance **result) {
  memory_map map = map_memory(model, threads);
  qc_fill(memory, 0, map.weights);
  qc_instance *instance = (void *)memory;
  instance->model = model;
  instance->threads = threads;
  instance->workers = (void *)(memory + map.workers);
  instance->frames = (void *)(memory + map.frames);
  instance->scratch = memory + map.scratch;
  instance->reserved_bytes = reserved_bytes;
  for (int i = 0; i < model->samples_at_once; i++)
    instance->frames[i] = (qc_frame){
        .arena = memory + map.arenas + (size_t)i * model->arena_bytes,
        .weights = memory + map.weights,
        .inputs = (const void **)(memory + map.inputs) + i * model->input_count,
        .outputs = (float **)(memory + map.outputs) + i * model->output_count,
        .bad_inputs = (int32_t *)(memory + map.bad_inputs) + i * model->input_count,
    };
  make_weights(model, instance->frames);
  qc_status status = qc_start_threads(instance);
  if (status == QC_OK) *result = instance;
  else qc_destroy(instance);
  return status;
}

qc_status qc_create(const qc_model *model, int threads, qc_instance **result) {
  qc_status status = check(model, threads, result);
  if (status != QC_OK) return status;
  size_t bytes = map_memory(model, threads).end;
  void *memory = qc_port_reserve(bytes);
  if (!memory)
    return qc_fail(QC_OUT_OF_RESOURCES, "cannot allocate %zu bytes; qc_create_in takes your own", bytes);
  return create(model, threads, memory, bytes, result);
}

qc_status qc_create_in(const qc_model *model, int threads, void *memory, size_t bytes,
                       qc_instance **result) {
  qc_status status = check(model, threads, result);
  if (status != QC_OK) return status;
  size_t needed = qc_memory_bytes(model, threads);
  if (!memory || bytes < needed)
    return qc_fail(QC_BAD_ARGUMENT, "this instance needs %zu bytes of memory", needed);
  return create(model, threads, (uint8_t *)memory + -(uintptr_t)memory % ALIGNMENT, 0, result);
}

void qc_destroy(qc_instance *instance) {
  if (!instance) return;
  qc_pool_stop(&instance->pool);
  if (instance->reserved_bytes) qc_port_release(instance, instance->reserved_bytes);
}

void qc_observe(qc_instance *instance, qc_observer *observer, void *context) {
  instance->observer = observer;
  instance->observer_context = context;
}
