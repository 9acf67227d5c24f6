/* What a model says of its inputs, outputs and classes. */
#include "error.h"
#include "program.h"

int qc_input_count(const qc_model *model) { return model->input_count; }

int qc_output_count(const qc_model *model) { return model->output_count; }

const qc_tensor *qc_input(const qc_model *model, int index) {
  return index >= 0 && index < model->input_count ? &model->inputs[index] : NULL;
}

const qc_tensor *qc_output(const qc_model *model, int index) {
  return index >= 0 && index < model->output_count ? &model->outputs[index] : NULL;
}

const char *qc_class_name(const qc_model *model, int index) {
  return index >= 0 && index < model->class_count ? model->class_names[index] : NULL;
}

qc_status qc_prepare_pixels(const qc_model *model, const uint8_t *pixels, float *input) {
  if (!model || !pixels || !input)
    return qc_fail(QC_BAD_ARGUMENT, "qc_prepare_pixels was given a null pointer");
  const qc_tensor *image = &model->inputs[0];
  size_t channels = image->rank == 3 ? (size_t)image->shape[0] : 1, area = image->size / channels;
  for (size_t channel = 0; channel < channels; channel++) {
    size_t own = channel % (size_t)model->statistics_count;
    for (size_t i = 0; i < area; i++)
      *input++ = (pixels[i * channels + channel] / 255.0f - model->mean[own]) / model->deviation[own];
  }
  return QC_OK;
}
