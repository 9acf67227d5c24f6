/* Prints the class of a binary PGM or PPM image that has the model's size. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static int fail(const char *message) {
  fprintf(stderr, "error: %s\n", message);
  return 1;
}

static int read_image(const char *path, const qc_tensor *image, uint8_t *pixels) {
  FILE *file = fopen(path, "rb");
  int kind, width, height, brightest;
  int fits = file && fscanf(file, "P%d %d %d %d", &kind, &width, &height, &brightest) == 4 &&
             fgetc(file) != EOF && kind == (image->shape[0] == 1 ? 5 : 6) && brightest == 255 &&
             height == image->shape[1] && width == image->shape[2] &&
             fread(pixels, 1, image->size, file) == image->size;
  if (file) fclose(file);
  return fits;
}

int main(int count, char **arguments) {
  const qc_model *model = qc_get_model();
  const qc_tensor *image = qc_input(model, 0), *classes = qc_output(model, 0);
  uint8_t *pixels = malloc(image->size);
  float *scores = malloc(classes->size * sizeof(float));
  if (!pixels || !scores) return fail("out of memory");
  if (count != 2 || image->rank != 3 || !read_image(arguments[1], image, pixels))
    return fail("give one binary PGM or PPM file of the model's size");

  qc_instance *instance;
  if (qc_create(model, 1, &instance) || qc_run_pixels(instance, pixels, &scores, 1))
    return fail(qc_last_error());

  int best = 0;
  for (int i = 1; i < (int)classes->size; i++)
    if (scores[i] > scores[best]) best = i;
  if (qc_class_name(model, best)) puts(qc_class_name(model, best));
  else printf("%d\n", best);

  qc_destroy(instance);
  free(pixels);
  free(scores);
  return 0;
}
