/* A QEMU plugin that counts how often each block of guest instructions runs.
 *
 * Each getppid() call of the guest, and its exit, is a mark. At a mark the plugin writes a line for
 * each block that ran since the last one: its address, its count, how many instructions it has,
 * its symbol and its bytes. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Version 1 of the plugin API (QEMU 6.0 to 8.2), declared here since Debian 12 ships no header. */
typedef uint64_t plugin_id;
size_t qemu_plugin_tb_n_insns(void *block);
uint64_t qemu_plugin_tb_vaddr(void *block);
void *qemu_plugin_tb_get_insn(void *block, size_t index);
const void *qemu_plugin_insn_data(void *instruction);
size_t qemu_plugin_insn_size(void *instruction);
const char *qemu_plugin_insn_symbol(void *instruction);
void qemu_plugin_register_vcpu_tb_exec_inline(void *block, int op, void *counter, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id id, void *callback);
void qemu_plugin_register_vcpu_syscall_cb(plugin_id id, void *callback);
void qemu_plugin_register_atexit_cb(plugin_id id, void *callback, void *context);
int qemu_plugin_version = 1;

enum { INLINE_ADD = 0, GETPPID = 173 };

typedef struct block {
  struct block *next;
  uint64_t address, runs;
  const char *symbol;
  size_t instructions, bytes;
  uint8_t code[];
} block;

static block *blocks;
static FILE *log_file;

static void on_translation(plugin_id id, void *translated) {
  size_t count = qemu_plugin_tb_n_insns(translated);
  const char *symbol = qemu_plugin_insn_symbol(qemu_plugin_tb_get_insn(translated, 0));
  size_t bytes = 0;
  for (size_t i = 0; i < count; i++)
    bytes += qemu_plugin_insn_size(qemu_plugin_tb_get_insn(translated, i));
  block *b = malloc(sizeof *b + bytes);
  *b = (block){blocks, qemu_plugin_tb_vaddr(translated), 0, symbol && *symbol ? symbol : "?", count};
  for (size_t i = 0; i < count; i++) {
    void *instruction = qemu_plugin_tb_get_insn(translated, i);
    size_t size = qemu_plugin_insn_size(instruction);
    memcpy(b->code + b->bytes, qemu_plugin_insn_data(instruction), size);
    b->bytes += size;
  }
  qemu_plugin_register_vcpu_tb_exec_inline(translated, INLINE_ADD, &b->runs, 1);
  blocks = b;
}

static void mark(void) {
  for (block *b = blocks; b; b = b->next) {
    if (!b->runs) continue;
    fprintf(log_file, "%" PRIu64 " %" PRIu64 " %zu %s ", b->address, b->runs, b->instructions,
            b->symbol);
    for (size_t i = 0; i < b->bytes; i++) fprintf(log_file, "%02x", b->code[i]);
    fputc('\n', log_file);
    b->runs = 0;
  }
  fputs("mark\n", log_file);
  fflush(log_file);
}

static void on_system_call(plugin_id id, unsigned cpu, int64_t number) {
  if (number == GETPPID) mark();
}

/* Its one argument is log=PATH. */
int qemu_plugin_install(plugin_id id, void *info, int count, char **arguments) {
  if (count != 1 || !(log_file = fopen(arguments[0] + strlen("log="), "w"))) return 1;
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
  qemu_plugin_register_atexit_cb(id, mark, NULL);
  return 0;
}
