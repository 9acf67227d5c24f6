"""From a lowered graph to a program: TVM kernels, a memory plan, a C driver and a link."""
