/* The processes and threads that Linux, Android and macOS have in common. */
#ifdef __ANDROID__
#include "bionic.h"
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>
#endif

#include "port.h"

long qc_port_process(void) { return getpid(); }

static void *enter(void *argument) {
  qc_port_thread *thread = argument;
  thread->function(thread->argument);
  return NULL;
}

bool qc_port_start(qc_port_thread *thread) {
  /* The host program's signals are not ours to take. */
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t handle;
  bool started = pthread_create(&handle, NULL, enter, thread) == 0;
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  if (started) thread->handle = (void *)handle;
  return started;
}

void qc_port_join(qc_port_thread *thread) { pthread_join((pthread_t)thread->handle, NULL); }

void qc_port_yield(void) { sched_yield(); }

typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t condition;
} posix_monitor;
_Static_assert(sizeof(posix_monitor) <= sizeof(qc_port_monitor), "a monitor needs more room");

static pthread_mutex_t *mutex(qc_port_monitor *m) { return &((posix_monitor *)m)->mutex; }
static pthread_cond_t *condition(qc_port_monitor *m) { return &((posix_monitor *)m)->condition; }

void qc_port_open(qc_port_monitor *monitor) {
  pthread_mutex_init(mutex(monitor), NULL);
  pthread_cond_init(condition(monitor), NULL);
}

void qc_port_close(qc_port_monitor *monitor) {
  pthread_cond_destroy(condition(monitor));
  pthread_mutex_destroy(mutex(monitor));
}

void qc_port_lock(qc_port_monitor *monitor) { pthread_mutex_lock(mutex(monitor)); }

void qc_port_unlock(qc_port_monitor *monitor) { pthread_mutex_unlock(mutex(monitor)); }

void qc_port_wait(qc_port_monitor *monitor) { pthread_cond_wait(condition(monitor), mutex(monitor)); }

void qc_port_wake_all(qc_port_monitor *monitor) { pthread_cond_broadcast(condition(monitor)); }
