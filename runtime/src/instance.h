#ifndef QCOMPILE_INSTANCE_H
#define QCOMPILE_INSTANCE_H

#include "pool.h"
#include "program.h"

/* It stands at the start of its own memory, and its pointers lead into the rest. */
struct qc_instance {
  const qc_model *model;
  int threads;
  qc_pool pool;
  qc_port_thread *workers;
  qc_frame *frames;      /* one for each sample that runs at once */
  uint8_t *scratch;      /* each thread's, one after another */
  size_t reserved_bytes; /* 0 if the memory is the caller's */
  qc_observer *observer;
  void *observer_context;
};

/* Starts the instance's threads, unless they are running. */
qc_status qc_start_threads(qc_instance *instance);

#endif
