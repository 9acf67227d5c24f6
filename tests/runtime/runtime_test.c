#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expand.h"
#include "program.h"

#define CHECK(condition)                                                                \
  if (!(condition)) {                                                                   \
    fprintf(stderr, "line %d: %s (last error: %s)\n", __LINE__, #condition, qc_last_error()); \
    exit(1);                                                                            \
  }

enum { LENGTH = 64, BATCH = 3 };

const qc_model *test_model(void);

static qc_instance *create(int threads) {
  qc_instance *instance;
  CHECK(qc_create(test_model(), threads, &instance) == QC_OK);
  return instance;
}

static void run_and_check(qc_instance *instance, int start) {
  float x[BATCH * LENGTH], y[BATCH * LENGTH];
  for (int i = 0; i < BATCH * LENGTH; i++) x[i] = (float)(start + i);
  CHECK(qc_run(instance, (const float *[]){x}, (float *[]){y}, BATCH) == QC_OK);
  for (int i = 0; i < BATCH * LENGTH; i++)
    CHECK(y[i] == (i % LENGTH ? x[i - 1] : 0) + ((i + 1) % LENGTH ? x[i + 1] : 0));
}

static void describes(void) {
  const qc_model *model = test_model();
  CHECK(qc_input_count(model) == 1 && qc_output_count(model) == 1);
  CHECK(qc_input(model, 0)->shape[1] == LENGTH && qc_output(model, 0)->size == LENGTH);
  CHECK(!qc_input(model, 1) && !qc_output(model, -1));
}

static void computes(void) {
  for (int threads = 1; threads <= 8; threads++) {
    qc_instance *instance = create(threads);
    for (int round = 0; round < 100; round++) run_and_check(instance, round);
    qc_destroy(instance);
  }
}

static void nothing(QC_KERNEL_PARAMETERS) {
  (void)frame, (void)scratch, (void)begin, (void)end;
}

static void copy_arena(void *context, int step, const uint8_t *arena) {
  (void)step;
  memcpy(context, arena, 16);
}

static void pads(void) {
  qc_buffer buffer = {.rows = 4, .row_bytes = 4, .top = 1, .bottom = 1, .left = 2, .right = 1, .fill = 7};
  qc_step step = {nothing, 1, 1, 1, 1, &buffer};
  qc_model model = *test_model();
  model.steps = &step;
  model.step_count = 1;
  qc_instance *instance;
  uint8_t seen[16], expected[16] = {7, 7, 7, 7, 7, 7, 0, 7, 7, 7, 0, 7, 7, 7, 7, 7};
  float x[LENGTH] = {0};
  CHECK(qc_create(&model, 1, &instance) == QC_OK);
  qc_observe(instance, copy_arena, seen);
  CHECK(qc_run(instance, (const float *[]){x}, (float *[]){x}, 1) == QC_OK);
  CHECK(memcmp(seen, expected, sizeof seen) == 0);
  qc_destroy(instance);
}

static void expands(void) {
  /* 3-bit indices: 1 2 7 0 5 3. */
  const uint8_t stream[] = {0xD1, 0xD1, 0x01, 0, 0, 0};
  const int16_t palette[] = {0, 1, 2, 3, 4, 5, 6, -7};
  qc_compressed stored = {.stream = stream, .palette = palette, .count = 6, .element_bytes = 2, .bits = 3};
  int16_t found[6];
  qc_expand(&stored, found);
  CHECK(memcmp(found, (int16_t[]){1, 2, -7, 0, 5, 3}, sizeof found) == 0);

  /* The same bits as a 1-bit index under a 2-bit gap. */
  stored.count = 3, stored.bits = 1, stored.gap_bits = 2, stored.common = 4;
  qc_expand(&stored, found);
  CHECK(memcmp(found, (int16_t[]){1, 4, 0}, 3 * sizeof *found) == 0);
}

static void refuses(void) {
  qc_instance *instance;
  CHECK(qc_create(test_model(), 0, &instance) == QC_BAD_ARGUMENT && !instance);
  CHECK(strstr(qc_last_error(), "threads"));
  CHECK(qc_create(NULL, 1, &instance) == QC_BAD_ARGUMENT);

  qc_model model = *test_model();
  model.features = (qc_feature[]){{"telepathy", {0x7FFF, 31, 0, 31}}, {NULL, {0}}};
  CHECK(qc_create(&model, 1, &instance) == QC_UNSUPPORTED_CPU);
  CHECK(strstr(qc_last_error(), "telepathy"));

  instance = create(1);
  CHECK(qc_run(instance, (const float *[]){NULL}, (float *[]){NULL}, 1) == QC_BAD_ARGUMENT);
  CHECK(qc_run_pixels(instance, (uint8_t[]){0}, (float *[]){NULL}, 1) == QC_BAD_ARGUMENT);
  CHECK(strstr(qc_last_error(), "not one image"));
  qc_destroy(instance);
  qc_destroy(NULL);
}

/* The linker sends the runtime's allocations through these. */
static _Thread_local int allocations;
void *__real_malloc(size_t size), *__real_calloc(size_t count, size_t size);
void *__wrap_malloc(size_t size) { return allocations++, __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return allocations++, __real_calloc(count, size); }

void *__real_mmap(void *at, size_t size, int access, int flags, int file, off_t offset);
void *__wrap_mmap(void *at, size_t size, int access, int flags, int file, off_t offset) {
  return allocations++, __real_mmap(at, size, access, flags, file, offset);
}

static void borrows_memory(void) {
  size_t bytes = qc_memory_bytes(test_model(), 2);
  uint8_t *memory = malloc(bytes + 1);
  memset(memory, 0xFF, bytes + 1);
  qc_instance *instance;
  CHECK(qc_create_in(test_model(), 2, memory, bytes - 1, &instance) == QC_BAD_ARGUMENT);
  int at_start = allocations;
  CHECK(qc_create_in(test_model(), 2, memory + 1, bytes, &instance) == QC_OK);
  run_and_check(instance, 0);
  qc_destroy(instance);
  CHECK(allocations == at_start);
  free(memory);
}

static void allocates_once(void) {
  qc_instance *instance = create(2);
  int at_start = allocations;
  run_and_check(instance, 0);
  CHECK(at_start > 0 && allocations == at_start);
  qc_destroy(instance);
}

static void *use_own_instance(void *unused) {
  qc_instance *instance = create(2);
  for (int round = 0; round < 100; round++) run_and_check(instance, round);
  qc_destroy(instance);
  return unused;
}

static void instances(void) {
  pthread_t threads[3];
  for (int i = 0; i < 3; i++) CHECK(!pthread_create(&threads[i], NULL, use_own_instance, NULL));
  for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
}

static void sleeps(void) {
  qc_instance *instance = create(3);
  for (int round = 0; round < 5; round++) {
    usleep(20000);
    run_and_check(instance, round);
  }
  usleep(20000);
  qc_destroy(instance);
}

static void forks(void) {
  qc_instance *instance = create(3);
  run_and_check(instance, 0);
  usleep(100000); /* A thread that is still starting may hold a lock of the sanitizer's. */
  pid_t child = fork();
  run_and_check(instance, 1);
  qc_destroy(instance);
  if (child == 0) _exit(0);
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int count, char **arguments) {
#define CASE(name) \
  if (count == 2 && strcmp(arguments[1], #name) == 0) return name(), 0;
  CASE(describes) CASE(computes) CASE(pads) CASE(expands) CASE(refuses)
  CASE(allocates_once) CASE(borrows_memory) CASE(instances) CASE(sleeps) CASE(forks)
  return 2;
}
