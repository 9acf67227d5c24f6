/* Lays out run.elf. The build defines VECTORS, RAM and RAM_BYTES for the board that QEMU emulates.
   Code lies in RAM too, since that is the board's largest memory. */
ENTRY(reset)
SECTIONS {
  .vectors VECTORS : { KEEP(*(.vectors)) }
  .text RAM : { *(.text*) *(.rodata*) *(.data*) *(.got*) }
  .bss (NOLOAD) : ALIGN(8) {
    *(.bss*)
    stack_bottom = ALIGN(8);
    stack_top = stack_bottom + 64K;
    free_memory = stack_top;
  }
  memory_end = RAM + RAM_BYTES;
  /DISCARD/ : { *(.ARM.exidx*) *(.ARM.extab*) }
}
