/* All that the runtime asks of the system. The files in ports/ implement it. */
#ifndef QCOMPILE_PORT_H
#define QCOMPILE_PORT_H

#include <stdbool.h>
#include <stddef.h>

/* Memory for an instance whose caller brings none; NULL if there is not enough. */
void *qc_port_reserve(size_t bytes);
void qc_port_release(void *memory, size_t bytes);

/* One of the words in which Linux lists the features of a CPU that is not x86. */
unsigned long qc_port_capabilities(unsigned word);
enum { QC_NEON = 1 << 1, QC_DOT_PRODUCTS = 1 << 20, QC_I8MM = 1 << 13 /* in the second word */ };

/* A number that changes in the child of a fork, where the parent's threads do not exist. */
long qc_port_process(void);

/* Room for a port's own objects. */
typedef struct {
  void (*function)(void *);
  void *argument;
  void *handle;
} qc_port_thread;
typedef union {
  max_align_t alignment;
  char bytes[128];
} qc_port_monitor;

/* Calls the thread's function on a new thread; false if it cannot. */
bool qc_port_start(qc_port_thread *thread);
void qc_port_join(qc_port_thread *thread);
void qc_port_yield(void);

/* A monitor is a lock with a condition to wait on. Waiting releases the lock meanwhile. */
void qc_port_open(qc_port_monitor *monitor);
void qc_port_close(qc_port_monitor *monitor);
void qc_port_lock(qc_port_monitor *monitor);
void qc_port_unlock(qc_port_monitor *monitor);
void qc_port_wait(qc_port_monitor *monitor);
void qc_port_wake_all(qc_port_monitor *monitor);

#endif
