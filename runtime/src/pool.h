/* Threads that share a step's tasks. They spin between steps, and sleep between inferences. */
#ifndef QCOMPILE_POOL_H
#define QCOMPILE_POOL_H

#include "program.h"

typedef struct qc_pool qc_pool;

/* Starts `workers` threads; NULL if that fails. */
qc_pool *qc_pool_create(int workers);

/* Whether the pool's threads are in this process, which after a fork they are not. */
int qc_pool_is_alive(const qc_pool *pool);

/* Runs all the step's tasks as `parts` ranges, on the workers and the calling thread. */
void qc_pool_run(qc_pool *pool, const qc_step *step, const qc_frame *frame, int parts);

void qc_pool_destroy(qc_pool *pool);

#endif
