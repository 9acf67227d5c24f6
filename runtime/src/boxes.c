/* From a detector's scores and offsets to its final boxes. */
#include <stdbool.h>

#include "error.h"
#include "program.h"

enum { MOST_CANDIDATES = 1000 };
static const float MOST_GROWTH = 4; /* the logarithm of a box's side over its anchor's */

typedef struct {
  float logit;
  int level, pixel, channel;
} candidate;

static float smaller(float a, float b) { return a < b ? a : b; }

static float larger(float a, float b) { return a > b ? a : b; }

/* A series for exp(x / 1024), squared ten times, since a build may not call libm. */
static float exponential(float x) {
  double small = larger(-80, smaller(x, 80)) / 1024.0, result = 1;
  for (int order = 6; order > 0; order--) result = 1 + result * small / order;
  for (int i = 0; i < 10; i++) result *= result;
  return (float)result;
}

static float sigmoid(float logit) { return 1 / (1 + exponential(-logit)); }

/* The logit whose score is `score`, by bisection. */
static float logit_of(float score) {
  float low = -80, high = 80;
  for (int i = 0; i < 32; i++) *(sigmoid((low + high) / 2) < score ? &low : &high) = (low + high) / 2;
  return low;
}

/* Keeps the best candidates in `best`, in order, and returns how many there are. */
static int gather(const qc_model *model, const float *const *outputs, float least, candidate *best) {
  int count = 0;
  for (int level = 0; level < model->level_count; level++) {
    const int *shape = model->outputs[2 * level].shape;
    int area = shape[1] * shape[2];
    for (int pixel = 0; pixel < area; pixel++)
      for (int channel = 0; channel < shape[0]; channel++) {
        float logit = outputs[2 * level][channel * area + pixel];
        if (!(logit > least)) continue;
        int place = count < MOST_CANDIDATES ? count++ : count - 1;
        for (; place > 0 && best[place - 1].logit < logit; place--) best[place] = best[place - 1];
        best[place] = (candidate){logit, level, pixel, channel};
        if (count == MOST_CANDIDATES) least = best[count - 1].logit;
      }
  }
  return count;
}

static qc_box decode(const qc_model *model, const float *const *outputs, candidate found) {
  const qc_level *level = &model->levels[found.level];
  const int *shape = model->outputs[2 * found.level].shape, *image = model->inputs[0].shape;
  int classes = shape[0] / level->anchors, anchor = found.channel / classes;
  int area = shape[1] * shape[2], cell[2] = {found.pixel % shape[2], found.pixel / shape[2]};
  const float *offsets = outputs[2 * found.level + 1] + 4 * anchor * area + found.pixel;
  float low[2], high[2];
  for (int axis = 0; axis < 2; axis++) {
    float size = level->sizes[2 * anchor + axis], limit = (float)image[2 - axis];
    float centre = ((float)cell[axis] + 0.5f) * (float)level->stride + offsets[axis * area] * size;
    float half = size * exponential(smaller(offsets[(2 + axis) * area], MOST_GROWTH)) / 2;
    low[axis] = larger(0, smaller(centre - half, limit));
    high[axis] = larger(0, smaller(centre + half, limit));
  }
  return (qc_box){low[0], low[1], high[0], high[1], sigmoid(found.logit), found.channel % classes};
}

static float area_of(qc_box box) {
  return larger(0, box.right - box.left) * larger(0, box.bottom - box.top);
}

static bool overlaps(qc_box a, qc_box b, float most) {
  float shared = area_of((qc_box){larger(a.left, b.left), larger(a.top, b.top),
                                  smaller(a.right, b.right), smaller(a.bottom, b.bottom), 0, 0});
  return a.label == b.label && shared > most * (area_of(a) + area_of(b) - shared);
}

qc_status qc_find_boxes(const qc_model *model, const float *const *outputs, float least_score,
                        float most_overlap, qc_box *boxes, size_t *count) {
  if (!model || !outputs || !boxes || !count)
    return qc_fail(QC_BAD_ARGUMENT, "qc_find_boxes was given a null pointer");
  if (!model->level_count) return qc_fail(QC_BAD_ARGUMENT, "the model is not a detector");
  candidate best[MOST_CANDIDATES];
  int candidates = gather(model, outputs, logit_of(least_score), best);
  size_t kept = 0;
  for (int i = 0; i < candidates && kept < *count; i++) {
    qc_box box = decode(model, outputs, best[i]);
    bool wanted = area_of(box) > 0;
    for (size_t j = 0; j < kept && wanted; j++) wanted = !overlaps(box, boxes[j], most_overlap);
    if (wanted) boxes[kept++] = box;
  }
  *count = kept;
  return QC_OK;
}
