/* The qcompile runtime: runs a compiled model. */
#ifndef QCOMPILE_H
#define QCOMPILE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define QC_API __attribute__((visibility("default")))
#define QC_MAX_THREADS 256

/* A compiled model. It is constant, and a build's model.h says how to get it. */
typedef struct qc_model qc_model;

/* A model's working memory and threads. One thread at a time may use an instance; separate
   instances are independent. */
typedef struct qc_instance qc_instance;

typedef enum {
  QC_OK = 0,
  QC_BAD_ARGUMENT = 1,
  QC_UNSUPPORTED_CPU = 2,
  QC_OUT_OF_RESOURCES = 3
} qc_status;

/* One sample of an input or output: float32, in PyTorch's axis order, without the batch. */
typedef struct {
  int rank;
  const int *shape;
  size_t size; /* the product of the shape */
} qc_tensor;

QC_API int qc_input_count(const qc_model *model);
QC_API int qc_output_count(const qc_model *model);

/* NULL if there is no such tensor. */
QC_API const qc_tensor *qc_input(const qc_model *model, int index);
QC_API const qc_tensor *qc_output(const qc_model *model, int index);

/* Checks the CPU, allocates all that qc_run needs, and unpacks the weights. `threads` counts the
   caller's own. */
QC_API qc_status qc_create(const qc_model *model, int threads, qc_instance **instance);

/* `inputs` and `outputs` hold a pointer for each tensor, to `batch` samples one after another. */
QC_API qc_status qc_run(qc_instance *instance, const float *const *inputs, float *const *outputs,
                        size_t batch);

/* Accepts NULL. */
QC_API void qc_destroy(qc_instance *instance);

/* Why this thread's last failed call failed. */
QC_API const char *qc_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
