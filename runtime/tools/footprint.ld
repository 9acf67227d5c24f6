/* Keeps only what a firmware takes from the library to run its model, so that its size is known. */
EXTERN(qc_create_in qc_run qc_run_pixels qc_class_name qc_last_error)
SECTIONS {
  .text 0 : { *(.text*) *(.rodata*) *(.data*) *(.got*) }
  .bss (NOLOAD) : { *(.bss*) }
  /DISCARD/ : { *(.ARM.exidx*) *(.ARM.extab*) }
}
