/* Classifies one picture with a model of the digits, with no heap and no system. */
#include "board.h"
#include "model.h"

enum { CLASSES = 10, O = 0, X = 255 };

/* A camera would fill this. */
static const uint8_t picture[8 * 8] = {
    O, O, X, X, X, O, O, O,
    O, O, X, O, X, X, O, O,
    O, X, X, O, O, X, O, O,
    O, X, O, O, O, X, X, O,
    O, X, O, O, O, X, X, O,
    O, X, X, O, O, X, O, O,
    O, O, X, O, X, X, O, O,
    O, O, X, X, X, O, O, O,
};
static uint8_t memory[QC_MODEL_MEMORY_BYTES];

int main(void) {
  const qc_model *model = qc_get_model();
  if (qc_input(model, 0)->size != sizeof picture || qc_output(model, 0)->size != CLASSES) {
    print("this example needs a model of the digits\n");
    return 1;
  }
  qc_instance *instance;
  float scores[CLASSES], *outputs[] = {scores};
  if (qc_create_in(model, 1, memory, sizeof memory, &instance) ||
      qc_run_pixels(instance, picture, outputs, 1)) {
    print(qc_last_error());
    return 1;
  }
  int best = 0;
  for (int i = 1; i < CLASSES; i++)
    if (scores[i] > scores[best]) best = i;
  print(qc_class_name(model, best));
  print("\n");
  return 0;
}
