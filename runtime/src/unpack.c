#include "unpack.h"

/* An index may straddle two bytes; the stored stream ends with a spare one. */
static int stored_index(const qc_layer *layer, uint64_t position) {
  uint64_t bit = position * (uint64_t)layer->bits;
  const uint8_t *bytes = (const uint8_t *)layer->stored + bit / 8;
  return (bytes[0] | bytes[1] << 8) >> bit % 8 & ((1 << layer->bits) - 1);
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
              layer->table[output * layer->table_stride + stored_index(layer, position)]);
        else ((float *)result)[cell] = ((const float *)layer->stored)[position];
        if (++slot == layer->unit) {
          slot = 0;
          cell += cells_per_step;
        }
      }
    }
  }
}
