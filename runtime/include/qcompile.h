/* The qcompile runtime: runs a compiled model. */
#ifndef QCOMPILE_H
#define QCOMPILE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__) && !defined(_WIN32)
#define QC_API __attribute__((visibility("default")))
#else
#define QC_API
#endif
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

/* The name of a class, in UTF-8; NULL if the model names none with that index. */
QC_API const char *qc_class_name(const qc_model *model, int index);

/* Checks the CPU, allocates all that qc_run needs, and prepares the weights. `threads` counts the
   caller's own. A microcontroller has no heap and one thread, and uses qc_create_in. */
QC_API qc_status qc_create(const qc_model *model, int threads, qc_instance **instance);

/* How much memory qc_create_in needs; 0 if an argument is bad. */
QC_API size_t qc_memory_bytes(const qc_model *model, int threads);

/* As qc_create, but it allocates nothing. `memory` may have any alignment and contents, and is the
   instance's until qc_destroy. */
QC_API qc_status qc_create_in(const qc_model *model, int threads, void *memory, size_t bytes,
                              qc_instance **instance);

/* `inputs` and `outputs` hold a pointer for each tensor, to `batch` samples one after another.
   An input that holds a NaN or an infinity is an error, after which the outputs mean nothing. */
QC_API qc_status qc_run(qc_instance *instance, const float *const *inputs, float *const *outputs,
                        size_t batch);

/* The same for a model that takes one image, from `batch` images of its size. They are rows of
   pixels with a byte for each channel, and are scaled and normalised as in training. */
QC_API qc_status qc_run_pixels(qc_instance *instance, const uint8_t *pixels, float *const *outputs,
                               size_t batch);

/* An upright photo of any size. A pixel starts with the model's channels: grey, or red, green and
   blue. Further bytes, such as alpha, are ignored. */
typedef struct {
  const uint8_t *pixels;
  int width, height, pixel_bytes;
  size_t row_bytes;
} qc_photo;

/* The point (x, y) of the model's input is (left + x * x_step, top + y * y_step) in the photo. */
typedef struct {
  float left, top, x_step, y_step;
} qc_placement;

/* Resizes and crops a photo as the model was evaluated, into the `pixels` that qc_run_pixels takes.
   `placement` may be NULL. It allocates nothing, and takes 40 KB of stack. */
QC_API qc_status qc_fit_photo(const qc_model *model, const qc_photo *photo, uint8_t *pixels,
                              qc_placement *placement);

/* An object that a detector found. Its corners are in the pixels of the model's input. */
typedef struct {
  float left, top, right, bottom;
  float score;
  int label;
} qc_box;

/* Turns a detector's `outputs` for one sample into boxes, best first. It keeps those that score
   over `least_score`, and drops any that overlaps a better one of its class by over `most_overlap`
   (intersection over union). `*count` gives the room in `boxes`, and receives their number. */
QC_API qc_status qc_find_boxes(const qc_model *model, const float *const *outputs, float least_score,
                               float most_overlap, qc_box *boxes, size_t *count);

/* Accepts NULL. */
QC_API void qc_destroy(qc_instance *instance);

/* Why this thread's last failed call failed. */
QC_API const char *qc_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
