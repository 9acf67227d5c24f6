#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

/* Spinning covers the gap between two steps; yielding lets a crowded machine get on. */
enum { SPINS = 2000, YIELDS = 200 };

struct qc_pool {
  /* Written only while no part is unclaimed or running. */
  qc_job *job;
  const void *context;
  int parts;

  atomic_int unclaimed, unfinished, sleepers;
  atomic_bool stopping;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
  pid_t process;
  int workers;
  pthread_t threads[];
};

static void relax(int waited) {
  if (waited >= SPINS) {
    sched_yield();
    return;
  }
#if defined(__x86_64__)
  __asm__ volatile("pause");
#else
  __asm__ volatile("yield");
#endif
}

/* Any thread takes any part, so a worker that the scheduler holds back delays nobody. */
static bool run_one_part(qc_pool *pool) {
  int left = atomic_load(&pool->unclaimed);
  while (left > 0 && !atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) {
  }
  if (left <= 0) return false;
  pool->job(pool->context, pool->parts - left, pool->parts);
  atomic_fetch_sub(&pool->unfinished, 1);
  return true;
}

static void sleep_until_needed(qc_pool *pool) {
  pthread_mutex_lock(&pool->mutex);
  atomic_fetch_add(&pool->sleepers, 1);
  if (atomic_load(&pool->unclaimed) == 0 && !atomic_load(&pool->stopping))
    pthread_cond_wait(&pool->wake, &pool->mutex);
  atomic_fetch_sub(&pool->sleepers, 1);
  pthread_mutex_unlock(&pool->mutex);
}

static void wake_sleepers(qc_pool *pool) {
  if (atomic_load(&pool->sleepers) == 0) return;
  pthread_mutex_lock(&pool->mutex);
  pthread_cond_broadcast(&pool->wake);
  pthread_mutex_unlock(&pool->mutex);
}

static void *work(void *argument) {
  qc_pool *pool = argument;
  for (int waited = 0; !atomic_load(&pool->stopping); waited++) {
    if (run_one_part(pool)) {
      waited = 0;
    } else if (waited < SPINS + YIELDS) {
      relax(waited);
    } else {
      sleep_until_needed(pool);
      waited = 0;
    }
  }
  return NULL;
}

qc_pool *qc_pool_create(int workers) {
  qc_pool *pool = calloc(1, sizeof *pool + (size_t)workers * sizeof *pool->threads);
  if (!pool) return NULL;
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->wake, NULL);
  pool->process = getpid();

  /* The host program's signals are not ours to take. */
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  while (pool->workers < workers && !pthread_create(&pool->threads[pool->workers], NULL, work, pool))
    pool->workers++;
  pthread_sigmask(SIG_SETMASK, &previous, NULL);

  if (pool->workers == workers) return pool;
  qc_pool_destroy(pool);
  return NULL;
}

int qc_pool_is_alive(const qc_pool *pool) { return pool && pool->process == getpid(); }

void qc_pool_run(qc_pool *pool, qc_job *job, const void *context, int parts) {
  pool->job = job;
  pool->context = context;
  pool->parts = parts;
  atomic_store(&pool->unfinished, parts);
  atomic_store(&pool->unclaimed, parts);
  wake_sleepers(pool);
  while (run_one_part(pool)) {
  }
  for (int waited = 0; atomic_load(&pool->unfinished) > 0; waited += waited < SPINS) relax(waited);
}

void qc_pool_destroy(qc_pool *pool) {
  if (qc_pool_is_alive(pool)) {
    atomic_store(&pool->stopping, true);
    wake_sleepers(pool);
    for (int i = 0; i < pool->workers; i++) pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
  }
  free(pool);
}
