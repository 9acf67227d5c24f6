#include "unpack.h"

#include <string.h>

typedef struct {
  uint64_t bit;
  uint32_t left; /* indices that the current entry has yet to give */
  uint32_t index;
} reader;

/* An entry may straddle four bytes; the stream ends with three spare ones. */
static uint32_t next_index(const qc_layer *layer, reader *from) {
  if (from->left == 0) {
    uint32_t entry;
    memcpy(&entry, (const uint8_t *)layer->stored + from->bit / 8, sizeof entry);
    entry >>= from->bit % 8;
    from->bit += (uint64_t)(layer->bits + layer->gap_bits);
    from->index = entry & ((1u << layer->bits) - 1);
    from->left = 1 + (entry >> layer->bits & ((1u << layer->gap_bits) - 1));
  }
  return --from->left ? (uint32_t)layer->common : from->index;
}

static void list_steps(const qc_layer *layer, uint8_t *weights) {
  int blocks = (layer->outputs + layer->width - 1) / layer->width, steps = layer->taps * layer->steps;
  size_t size = (size_t)layer->listed_step_bytes;
  int32_t *row = (void *)(weights + (size_t)blocks * (size_t)steps * size);
  for (int block = 0; block < blocks; block++, row += 1 + steps)
    for (int step = 0; step < steps; step++, weights += size)
      if (weights[0] || memcmp(weights, weights + 1, size - 1)) row[++row[0]] = step;
}

static float mixed(const qc_layer *layer, int output, int tap, int input) {
  int columns = layer->taps / layer->rows, count = layer->stored_columns;
  const float *factors = layer->mix + tap % columns * count;
  const float *row = (const float *)layer->stored + (output * layer->rows + tap / columns) * count * layer->inputs;
  double sum = 0;
  for (int column = 0; column < count; column++)
    sum += (double)factors[column] * row[column * layer->inputs + input];
  return (float)sum;
}

/* `cell` counts units, and `slot` is the place within that unit. */
static void put(const qc_layer *layer, void *result, size_t cell, int slot, int value) {
  size_t at = cell * (size_t)layer->unit + (size_t)slot;
  switch (layer->form) {
    case QC_FLOAT32: ((float *)result)[at] = (float)value; break;
    case QC_INT32: ((int32_t *)result)[at] = value; break;
    case QC_INT16: ((int16_t *)result)[at] = (int16_t)value; break;
    case QC_INT8: ((int8_t *)result)[at] = (int8_t)value; break;
    case QC_WORDS:
    case QC_NIBBLES:
      for (int plane = 0; plane < layer->planes; plane++, cell += (size_t)layer->width) {
        uint32_t bit = (uint32_t)(value >> plane & 1) << slot;
        if (layer->form == QC_WORDS) ((uint32_t *)result)[cell] |= bit;
        else ((uint8_t *)result)[cell] |= (uint8_t)bit;
      }
  }
}

void qc_unpack(const qc_layer *description, uint8_t *weights) {
  const qc_layer copy = *description, *layer = &copy; /* which no store can alias */
  void *result = weights + layer->offset;
  size_t cells_per_step = (size_t)layer->planes * (size_t)layer->width;
  uint64_t position = 0;
  reader stream = {0};
  for (int output = 0; output < layer->outputs; output++) {
    int block = output / layer->width, lane = output % layer->width;
    int first = output / layer->outputs_per_group * layer->inputs;
    if (layer->starts) first -= layer->starts[block] * layer->unit;
    for (int tap = 0; tap < layer->taps; tap++) {
      int step = (block * layer->taps + tap) * layer->steps + first / layer->unit;
      size_t cell = (size_t)step * cells_per_step + (size_t)lane;
      for (int input = 0, slot = first % layer->unit; input < layer->inputs; input++, position++) {
        if (layer->table)
          put(layer, result, cell, slot,
              layer->table[output * layer->table_stride + (int)next_index(layer, &stream)]);
        else if (layer->mix) ((float *)result)[cell] = mixed(layer, output, tap, input);
        else ((float *)result)[cell] = ((const float *)layer->stored)[position];
        if (++slot == layer->unit) {
          slot = 0;
          cell += cells_per_step;
        }
      }
    }
  }
  if (layer->listed_step_bytes) list_steps(layer, result);
}
