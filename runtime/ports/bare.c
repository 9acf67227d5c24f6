/* The port to a machine with no system: no heap, no threads, and a CPU that is known in advance. */
#include "pool.h"

void *qc_port_reserve(size_t bytes) { return NULL; }

void qc_port_release(void *memory, size_t bytes) {}

unsigned long qc_port_capabilities(unsigned word) { return 0; }

bool qc_pool_start(qc_pool *pool, qc_port_thread *threads, int count) { return false; }

bool qc_pool_is_alive(const qc_pool *pool) { return false; }

void qc_pool_run(qc_pool *pool, qc_job *job, const void *context, int parts) {
  for (int part = 0; part < parts; part++) job(context, part, parts);
}

void qc_pool_stop(qc_pool *pool) {}
