/* Fits a photo of any size to a model's input, with the filter that evaluation uses: bicubic, and
   widened when it shrinks. It goes down strips of columns, so that it needs no more than a stack. */
#include "bytes.h"
#include "error.h"
#include "program.h"

enum { STRIP = 16, MOST_TAPS = 256, MOST_SHRINKING = 63, MOST_CHANNELS = 4, GREY = 128 };

/* Along one axis, output i is centred on start + (i + 0.5) * step in the photo. */
typedef struct {
  double start, step;
  int length, outputs;
} axis;

typedef struct {
  int first, count;
  float weights[MOST_TAPS];
} filter;

static double cubic(double x) {
  if (x < 0) x = -x;
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

static void make_filter(const axis *along, int output, filter *made) {
  double centre = along->start + (output + 0.5) * along->step;
  double spread = along->step > 1 ? along->step : 1, total = 0;
  int first = (int)(centre - 2 * spread + 0.5), stop = (int)(centre + 2 * spread + 0.5);
  made->first = first < 0 ? 0 : first;
  made->count = (stop > along->length ? along->length : stop) - made->first;
  for (int i = 0; i < made->count; i++)
    total += made->weights[i] = (float)cubic((made->first + i + 0.5 - centre) / spread);
  for (int i = 0; i < made->count; i++) made->weights[i] /= (float)total;
}

static uint8_t to_byte(float value) {
  return value <= 0 ? 0 : value >= 255 ? 255 : (uint8_t)(value + 0.5f);
}

static void filter_row(const uint8_t *row, int pixel_bytes, int channels, const filter *columns,
                       int count, uint8_t *result) {
  for (const filter *column = columns; column < columns + count; column++) {
    const uint8_t *pixel = row + (size_t)column->first * (size_t)pixel_bytes;
    float sums[MOST_CHANNELS] = {0};
    for (int i = 0; i < column->count; i++, pixel += pixel_bytes)
      for (int c = 0; c < channels; c++) sums[c] += column->weights[i] * pixel[c];
    for (int c = 0; c < channels; c++) *result++ = to_byte(sums[c]);
  }
}

static void resize(const qc_photo *photo, const axis *across, const axis *down, int channels,
                   uint8_t *pixels, size_t row_bytes) {
  filter columns[STRIP], rows;
  uint8_t ring[MOST_TAPS][STRIP * MOST_CHANNELS]; /* the latest rows, filtered across */
  qc_fill(ring, 0, sizeof ring);
  for (int left = 0; left < across->outputs; left += STRIP) {
    int count = across->outputs - left < STRIP ? across->outputs - left : STRIP, filtered = 0;
    for (int x = 0; x < count; x++) make_filter(across, left + x, &columns[x]);
    for (int y = 0; y < down->outputs; y++) {
      make_filter(down, y, &rows);
      if (filtered < rows.first) filtered = rows.first;
      for (; filtered < rows.first + rows.count; filtered++)
        filter_row(photo->pixels + (size_t)filtered * photo->row_bytes, photo->pixel_bytes, channels,
                   columns, count, ring[filtered % MOST_TAPS]);
      float sums[STRIP * MOST_CHANNELS];
      qc_fill(sums, 0, sizeof sums);
      for (int i = 0; i < rows.count; i++)
        for (int n = 0; n < STRIP * MOST_CHANNELS; n++)
          sums[n] += rows.weights[i] * ring[(rows.first + i) % MOST_TAPS][n];
      uint8_t *result = pixels + (size_t)y * row_bytes + (size_t)(left * channels);
      for (int n = 0; n < count * channels; n++) result[n] = to_byte(sums[n]);
    }
  }
}

/* `step` is the photo's pixels for each of the input's, where the aspect is kept. */
static axis place(const qc_model *model, int length, int outputs, double step) {
  if (model->fit == QC_CROP) return (axis){(length - step * outputs) / 2, step, length, outputs};
  if (model->fit == QC_LETTERBOX) outputs = length < step ? 1 : (int)(length / step + 0.5);
  return (axis){0, (double)length / outputs, length, outputs};
}

qc_status qc_fit_photo(const qc_model *model, const qc_photo *photo, uint8_t *pixels,
                       qc_placement *placement) {
  if (!model || !photo || !photo->pixels || !pixels)
    return qc_fail(QC_BAD_ARGUMENT, "qc_fit_photo was given a null pointer");
  if (!model->pixel_step) return qc_fail_for_pixels();
  int channels = model->inputs->shape[0], height = model->inputs->shape[1];
  int width = model->inputs->shape[2];
  if (photo->width < 1 || photo->height < 1 || photo->pixel_bytes < channels ||
      photo->row_bytes < (size_t)photo->width * (size_t)photo->pixel_bytes)
    return qc_fail(QC_BAD_ARGUMENT, "a photo needs whole rows of pixels with %d channels", channels);

  double x = (double)photo->width / width, y = (double)photo->height / height;
  double step = model->fit == QC_CROP ? model->centre * (x < y ? x : y) : x < y ? y : x;
  axis across = place(model, photo->width, width, step), down = place(model, photo->height, height, step);
  if (across.step > MOST_SHRINKING || down.step > MOST_SHRINKING)
    return qc_fail(QC_BAD_ARGUMENT, "a photo can be shrunk at most %d times", MOST_SHRINKING);
  qc_fill(pixels, GREY, model->inputs->size);
  resize(photo, &across, &down, channels, pixels, (size_t)(width * channels));
  if (placement)
    *placement = (qc_placement){(float)across.start, (float)down.start, (float)across.step, (float)down.step};
  return QC_OK;
}
