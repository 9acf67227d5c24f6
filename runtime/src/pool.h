/* Threads that share a job's parts. They spin between jobs, and sleep between inferences. */
#ifndef QCOMPILE_POOL_H
#define QCOMPILE_POOL_H

typedef struct qc_pool qc_pool;

/* Starts `workers` threads; NULL if that fails. */
qc_pool *qc_pool_create(int workers);

/* Whether the pool's threads are in this process, which after a fork they are not. */
int qc_pool_is_alive(const qc_pool *pool);

typedef void qc_job(const void *context, int part, int parts);

/* Runs each of the job's parts once, on the workers and the calling thread. */
void qc_pool_run(qc_pool *pool, qc_job *job, const void *context, int parts);

void qc_pool_destroy(qc_pool *pool);

#endif
