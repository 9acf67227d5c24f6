/* Threads that share a job's parts. They spin between jobs, and sleep between inferences. */
#ifndef QCOMPILE_POOL_H
#define QCOMPILE_POOL_H

#include "port.h"
#include "qcompile.h"

typedef void qc_job(const void *context, int part, int parts);

#if __STDC_HOSTED__
#include <stdatomic.h>

#define QC_POOL_MOST_THREADS QC_MAX_THREADS

/* A zeroed pool has no threads. */
typedef struct {
  /* Written only while no part is unclaimed or running. */
  qc_job *job;
  const void *context;
  int parts;

  atomic_int unclaimed, sleepers;
  atomic_bool stopping;
  _Alignas(64) atomic_int unfinished; /* apart from the line that idle workers watch */
  qc_port_monitor monitor;
  long process;
  int workers;
  qc_port_thread *threads; /* NULL while it is stopped */
} qc_pool;
#else
#define QC_POOL_MOST_THREADS 1
typedef char qc_pool; /* ports/bare.c stands in for pool.c */
#endif

/* Starts a worker in each of `count` threads, which the caller owns. False if that fails. */
bool qc_pool_start(qc_pool *pool, qc_port_thread *threads, int count);

/* Whether the pool's threads are in this process, which after a fork they are not. */
bool qc_pool_is_alive(const qc_pool *pool);

/* Runs each of the job's parts once, on the workers and the calling thread. */
void qc_pool_run(qc_pool *pool, qc_job *job, const void *context, int parts);

void qc_pool_stop(qc_pool *pool);

#endif
