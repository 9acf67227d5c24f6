/* Starts the core, and prints through the debugger or emulator, by semihosting. */
#include <stdint.h>

#include "board.h"

enum { PRINT = 4, EXIT = 0x20, APPLICATION_EXIT = 0x20026 };

extern uint32_t data_in_flash[], data_start[], data_end[], bss_end[], stack_top[];

static void ask_host(int operation, const void *arguments) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = arguments;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

void print(const char *text) { ask_host(PRINT, text); }

void reset(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* turns the FPU on */
  __asm__ volatile("dsb\nisb" ::: "memory");
  const uint32_t *initial = data_in_flash;
  for (volatile uint32_t *word = data_start; word < bss_end; word++)
    *word = word < data_end ? *initial++ : 0;
  ask_host(EXIT, (int[]){APPLICATION_EXIT, main()});
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_top, reset};
