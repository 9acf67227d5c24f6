#include "pool.h"

#if __STDC_HOSTED__

/* Spinning covers the gap between two steps; yielding lets a crowded machine get on. */
enum { SPINS = 2000, YIELDS = 200 };

static void relax(int waited) {
  if (waited >= SPINS) {
    qc_port_yield();
    return;
  }
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__arm__) || defined(__aarch64__)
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
  qc_port_lock(&pool->monitor);
  atomic_fetch_add(&pool->sleepers, 1);
  if (atomic_load(&pool->unclaimed) == 0 && !atomic_load(&pool->stopping))
    qc_port_wait(&pool->monitor);
  atomic_fetch_sub(&pool->sleepers, 1);
  qc_port_unlock(&pool->monitor);
}

static void wake_sleepers(qc_pool *pool) {
  if (atomic_load(&pool->sleepers) == 0) return;
  qc_port_lock(&pool->monitor);
  qc_port_wake_all(&pool->monitor);
  qc_port_unlock(&pool->monitor);
}

static void work(void *argument) {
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
}

bool qc_pool_start(qc_pool *pool, qc_port_thread *threads, int count) {
  *pool = (qc_pool){.process = qc_port_process(), .threads = threads};
  qc_port_open(&pool->monitor);
  for (; pool->workers < count; pool->workers++) {
    threads[pool->workers] = (qc_port_thread){.function = work, .argument = pool};
    if (!qc_port_start(&threads[pool->workers])) {
      qc_pool_stop(pool);
      return false;
    }
  }
  return true;
}

bool qc_pool_is_alive(const qc_pool *pool) {
  return pool->threads && pool->process == qc_port_process();
}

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

void qc_pool_stop(qc_pool *pool) {
  if (!qc_pool_is_alive(pool)) return;
  atomic_store(&pool->stopping, true);
  wake_sleepers(pool);
  for (int i = 0; i < pool->workers; i++) qc_port_join(&pool->threads[i]);
  qc_port_close(&pool->monitor);
  pool->threads = NULL;
}
#endif
