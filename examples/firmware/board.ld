/* A small chip's memory: the link fails if the firmware outgrows it. */
MEMORY {
  FLASH (rx) : ORIGIN = 0, LENGTH = 128K
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 12K
}
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
  .data : ALIGN(4) { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
  .bss (NOLOAD) : { *(.bss*) . = ALIGN(4); bss_end = .; } > RAM
  .stack (NOLOAD) : ALIGN(8) { . += 2K; stack_top = .; } > RAM
  data_in_flash = LOADADDR(.data);
  /DISCARD/ : { *(.ARM.exidx*) }
}
