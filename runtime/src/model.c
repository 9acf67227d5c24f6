/* What a model says of its inputs, outputs and classes. */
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
