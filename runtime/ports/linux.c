/* The memory and the CPU's features on Linux and Android. */
#include <stdint.h>

#ifdef __ANDROID__
#include "bionic.h"
#else
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "port.h"

enum { HUGE_PAGE = 2 << 20 };

static size_t whole_pages(size_t bytes) {
  size_t page = getauxval(AT_PAGESZ);
  return (bytes + page - 1) / page * page;
}

/* Huge pages, where they are granted, spare the kernels most TLB misses. They must be aligned, so
   this maps one too many and gives back both ends. */
void *qc_port_reserve(size_t bytes) {
  bytes = whole_pages(bytes);
  uint8_t *mapped =
      mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return NULL;
  size_t skipped = -(uintptr_t)mapped % HUGE_PAGE;
  if (skipped) munmap(mapped, skipped);
  munmap(mapped + skipped + bytes, HUGE_PAGE - skipped);
  madvise(mapped + skipped, bytes, MADV_HUGEPAGE);
  return mapped + skipped;
}

void qc_port_release(void *memory, size_t bytes) { munmap(memory, bytes); }

#ifdef __riscv
/* A kernel before 6.4 cannot say, and the user's choice of target then stands. */
unsigned long qc_port_capabilities(unsigned word) {
  enum { HWPROBE = 258, EXTENSIONS = 4 };
  struct {
    int64_t key;
    uint64_t value;
  } question = {EXTENSIONS + word, 0};
  return syscall(HWPROBE, &question, 1, 0, NULL, 0) ? ~0ul : question.value;
}
#else
unsigned long qc_port_capabilities(unsigned word) { return getauxval(word ? AT_HWCAP2 : AT_HWCAP); }
#endif
