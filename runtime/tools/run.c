/* A build's `run` program: runs the model on files, or times it. */
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "tracing.h"

static const char usage[] =
    "usage: run [--threads N] [--trace FILE] [--overwrite] INPUT... OUTPUT...\n"
    "       run [--threads N] [--profile] --time SECONDS\n"
    "Files hold raw float32 samples in PyTorch's axis order, one file for each tensor.\n";

enum { LEAST_RUNS = 5, MOST_RUNS = 100000 };

typedef struct {
  const qc_model *model;
  qc_instance *instance;
  float **tensors; /* one sample of each input, then of each output */
  FILE *trace;
  bool overwrite;
  double *step_seconds, last_moment;
} session;

__attribute__((format(printf, 1, 2), noreturn)) static void die(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("error: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  exit(1);
}

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count, size);
  if (!memory) die("out of memory");
  return memory;
}

static FILE *open_file(const char *path, const char *mode) {
  FILE *file = fopen(path, mode);
  if (!file) die("cannot open %s: %s", path, strerror(errno));
  return file;
}

static void close_file(FILE *file, const char *path) {
  if (ferror(file) | fclose(file)) die("cannot read or write %s: %s", path, strerror(errno));
}

static double parse_number(const char *text, double most) {
  char *end;
  double value = strtod(text, &end);
  if (*end || !(value > 0 && value <= most)) die("expected a number up to %g, got '%s'", most, text);
  return value;
}

static double now(void) {
  struct timespec moment;
  clock_gettime(CLOCK_MONOTONIC, &moment);
  return (double)moment.tv_sec + (double)moment.tv_nsec * 1e-9;
}

static void infer(session *s) {
  if (qc_run(s->instance, (const float *const *)s->tensors, s->tensors + s->model->input_count, 1))
    die("%s", qc_last_error());
}

static void describe(const qc_model *model) {
  fputs(usage, stderr);
  for (int i = 0; i < model->input_count + model->output_count; i++) {
    fputs(i < model->input_count ? "  input:  N" : "  output: N", stderr);
    for (int axis = 0; axis < tensor(model, i)->rank; axis++)
      fprintf(stderr, " x %d", tensor(model, i)->shape[axis]);
    fputc('\n', stderr);
  }
}

static void write_trace(void *file, const uint8_t *bytes, size_t count) { fwrite(bytes, 1, count, file); }

/* Whether every input had another sample. */
static bool read_sample(session *s, FILE **files, char **paths) {
  int complete = 0;
  for (int i = 0; i < s->model->input_count; i++) {
    size_t wanted = tensor(s->model, i)->size * sizeof(float);
    size_t found = fread(s->tensors[i], 1, wanted, files[i]);
    if (found && found < wanted) die("%s does not hold whole samples of %zu bytes", paths[i], wanted);
    complete += found == wanted;
  }
  if (complete && complete < s->model->input_count) die("the inputs differ in their batch size");
  return complete > 0;
}

static size_t file_bytes(const char *path) {
  struct stat status;
  return stat(path, &status) == 0 && S_ISREG(status.st_mode) ? (size_t)status.st_size : 0;
}

/* So that a slip such as `run *.bin` loses nothing, only what must be an earlier result gives way. */
static void check_replaceable(const qc_model *model, char **paths, int index) {
  size_t found = file_bytes(paths[index]), sample = tensor(model, index)->size * sizeof(float);
  size_t samples = file_bytes(paths[0]) / (tensor(model, 0)->size * sizeof(float));
  bool is_result = found % sample == 0;
  for (int i = 0; i < model->input_count; i++) {
    bool could_be_input = found % (tensor(model, i)->size * sizeof(float)) == 0;
    bool is_this_result = found == samples * sample && found != file_bytes(paths[i]);
    if (could_be_input && !is_this_result) is_result = false;
  }
  if (found && !is_result)
    die("%s exists, and may not be an earlier output; pass --overwrite to replace it", paths[index]);
}

static void run_files(session *s, char **paths) {
  int inputs = s->model->input_count, count = inputs + s->model->output_count;
  FILE **files = allocate((size_t)count, sizeof *files);
  for (int i = 0; i < inputs; i++) files[i] = open_file(paths[i], "rb");
  bool more = read_sample(s, files, paths);
  for (int i = inputs; i < count && !s->overwrite; i++) check_replaceable(s->model, paths, i);
  for (int i = inputs; i < count; i++) files[i] = open_file(paths[i], "wb");
  for (; more; more = read_sample(s, files, paths)) {
    infer(s);
    for (int i = inputs; i < count; i++)
      fwrite(s->tensors[i], sizeof(float), tensor(s->model, i)->size, files[i]);
  }
  for (int i = 0; i < count; i++) close_file(files[i], paths[i]);
  free(files);
}

static void time_step(void *context, int index, const uint8_t *arena) {
  (void)arena;
  session *s = context;
  double moment = now(), seconds = moment - s->last_moment;
  if (s->step_seconds[index] == 0 || seconds < s->step_seconds[index])
    s->step_seconds[index] = seconds;
  s->last_moment = moment;
}

static int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

static void time_model(session *s, double duration, bool profile) {
  for (int i = 0; i < s->model->input_count; i++)
    for (size_t j = 0; j < tensor(s->model, i)->size; j++)
      s->tensors[i][j] = (float)rand() / (float)RAND_MAX * 2 - 1;
  s->step_seconds = allocate((size_t)s->model->step_count, sizeof(double));
  if (profile) qc_observe(s->instance, time_step, s);

  double *seconds = allocate(MOST_RUNS, sizeof *seconds), deadline = now() + duration;
  size_t runs = 0;
  while (runs < LEAST_RUNS || (runs < MOST_RUNS && now() < deadline)) {
    double start = s->last_moment = now();
    infer(s);
    seconds[runs++] = now() - start;
  }
  qsort(seconds, runs, sizeof *seconds, ascending);
  printf("{\"min_ms\": %.6f, \"median_ms\": %.6f, \"runs\": %zu", seconds[0] * 1e3,
         seconds[runs / 2] * 1e3, runs);
  for (int i = 0; profile && i < s->model->step_count; i++)
    printf("%s%.6f", i ? ", " : ", \"step_ms\": [", s->step_seconds[i] * 1e3);
  puts(profile ? "]}" : "}");
  free(seconds);
  free(s->step_seconds);
}

int main(int count, char **arguments) {
  static const struct option options[] = {{"threads", required_argument, NULL, 'j'},
                                          {"time", required_argument, NULL, 't'},
                                          {"trace", required_argument, NULL, 'r'},
                                          {"profile", no_argument, NULL, 'p'},
                                          {"overwrite", no_argument, NULL, 'o'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
  session s = {.model = QC_MODEL()};
  int threads = 1, tensors = s.model->input_count + s.model->output_count, option;
  double duration = 0;
  bool profile = false;
  const char *trace_path = NULL;
  while ((option = getopt_long(count, arguments, "", options, NULL)) != -1) {
    if (option == 'j') threads = (int)parse_number(optarg, QC_MAX_THREADS);
    else if (option == 't') duration = parse_number(optarg, 3600);
    else if (option == 'r') trace_path = optarg;
    else if (option == 'o') s.overwrite = true;
    else if (option == 'p') profile = true;
    else break;
  }
  if (option != -1 || count - optind != (duration > 0 ? 0 : tensors)) {
    describe(s.model);
    return option == 'h' ? 0 : 2;
  }

  if (qc_create(s.model, threads, &s.instance)) die("%s", qc_last_error());
  s.tensors = allocate((size_t)tensors, sizeof *s.tensors);
  for (int i = 0; i < tensors; i++) s.tensors[i] = allocate(tensor(s.model, i)->size, sizeof(float));
  if (trace_path) {
    s.trace = open_file(trace_path, "wb");
    qc_observe(s.instance, trace_step, s.trace);
  }
  if (duration > 0) time_model(&s, duration, profile);
  else run_files(&s, arguments + optind);

  if (s.trace) close_file(s.trace, trace_path);
  for (int i = 0; i < tensors; i++) free(s.tensors[i]);
  free(s.tensors);
  qc_destroy(s.instance);
  return 0;
}
