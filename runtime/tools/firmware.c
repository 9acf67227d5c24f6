/* A microcontroller build's `run.elf`. Under QEMU it runs the model on the host's files, which it
   reaches by semihosting. Its arguments are INPUT... OUTPUT... [--trace FILE]. */
#include <stdbool.h>

#include "tracing.h"

enum { OPEN = 1, PRINT = 4, WRITE = 5, READ = 6, COMMAND_LINE = 0x15, EXIT = 0x20 };
enum { READING = 1, WRITING = 5, APPLICATION_EXIT = 0x20026, COMMAND_BYTES = 16384 };
static const uint32_t UNTOUCHED = 0x5EA15EA1;

/* The linker script places these. QEMU's memory starts as zeros. */
extern uint32_t stack_bottom[], stack_top[];
extern uint8_t free_memory[], memory_end[];

static int ask_host(int operation, const void *arguments) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = arguments;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

static void leave(int status) { ask_host(EXIT, (int[]){APPLICATION_EXIT, status}); }

static void die(const char *message) {
  ask_host(PRINT, message);
  leave(1);
}

static void fault(void) { die("the emulated core took a fault"); }

static void *allocate(size_t bytes) {
  static size_t used;
  uint8_t *memory = free_memory + used;
  if (bytes > (size_t)(memory_end - memory)) die("the model does not fit the emulated board");
  used += (bytes + 7) / 8 * 8;
  return memory;
}

/* Opens the file that the next word names; -1 if it cannot. */
static int open_next(char **words, int mode) {
  char *name = *words;
  int length = 0;
  while (name[length] && name[length] != ' ') length++;
  *words += length + (name[length] == ' ');
  name[length] = 0;
  return length ? ask_host(OPEN, (int[]){(int)name, mode, length}) : -1;
}

/* Reads or writes; true if all of it was done. */
static bool transfer(int operation, int file, const void *bytes, size_t count) {
  return ask_host(operation, (int[]){file, (int)bytes, (int)count}) == 0;
}

static void write_trace(void *file, const uint8_t *bytes, size_t count) {
  if (!transfer(WRITE, (int)file, bytes, count)) die("cannot write the trace");
}

static void print_stack_use(const uint32_t *caller) {
  const uint32_t *deepest = stack_bottom;
  while (*deepest == UNTOUCHED) deepest++;
  static char text[] = "stack bytes: 000000";
  char *digit = text + sizeof text - 1;
  for (unsigned n = (unsigned)(caller - deepest) * 4; n; n /= 10) *--digit = (char)('0' + n % 10);
  ask_host(PRINT, text);
}

__attribute__((noinline)) static void run_files(void) {
  uint32_t *stack;
  __asm__ volatile("mov %0, sp" : "=r"(stack));
  for (volatile uint32_t *word = stack_bottom; word < stack; word++) *word = UNTOUCHED;

  const qc_model *model = QC_MODEL();
  int inputs = model->input_count, count = inputs + model->output_count;
  char *words = allocate(COMMAND_BYTES);
  int *files = allocate((size_t)count * sizeof *files);
  float **tensors = allocate((size_t)count * sizeof *tensors);
  if (ask_host(COMMAND_LINE, (int[]){(int)words, COMMAND_BYTES})) die("too many arguments");
  for (int i = 0; i < count; i++) {
    tensors[i] = allocate(tensor(model, i)->size * sizeof(float));
    if ((files[i] = open_next(&words, i < inputs ? READING : WRITING)) < 0) die("cannot open a file");
  }
  qc_instance *instance;
  size_t bytes = qc_memory_bytes(model, 1);
  if (qc_create_in(model, 1, allocate(bytes), bytes, &instance)) die(qc_last_error());
  if (*words) {
    words += sizeof "--trace";
    qc_observe(instance, trace_step, (void *)open_next(&words, WRITING));
  }

  for (int i = 0;; i = (i + 1) % count) {
    if (i == inputs && qc_run(instance, (const float **)tensors, tensors + inputs, 1))
      die(qc_last_error());
    if (transfer(i < inputs ? READ : WRITE, files[i], tensors[i], tensor(model, i)->size * 4)) continue;
    if (i > 0) die("cannot read or write a whole sample");
    break;
  }
  print_stack_use(stack);
}

/* The FPU must be on before any function that may use it starts. */
void reset(void) {
#if __ARM_ARCH > 6
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;
  __asm__ volatile("dsb\nisb" ::: "memory");
#endif
  run_files();
  leave(0);
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_top, reset, fault, fault};
