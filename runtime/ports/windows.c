/* The port to Windows. */
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "port.h"

void *qc_port_reserve(size_t bytes) {
  return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void qc_port_release(void *memory, size_t bytes) { VirtualFree(memory, 0, MEM_RELEASE); }

unsigned long qc_port_capabilities(unsigned word) {
  enum { HAS_DOT_PRODUCTS = 43, HAS_I8MM = 66 };
  if (word) return IsProcessorFeaturePresent(HAS_I8MM) ? QC_I8MM : 0;
  return QC_NEON | (IsProcessorFeaturePresent(HAS_DOT_PRODUCTS) ? QC_DOT_PRODUCTS : 0);
}

long qc_port_process(void) { return 0; }

static DWORD WINAPI enter(void *argument) {
  qc_port_thread *thread = argument;
  thread->function(thread->argument);
  return 0;
}

bool qc_port_start(qc_port_thread *thread) {
  thread->handle = CreateThread(NULL, 0, enter, thread, 0, NULL);
  return thread->handle != NULL;
}

void qc_port_join(qc_port_thread *thread) {
  WaitForSingleObject(thread->handle, INFINITE);
  CloseHandle(thread->handle);
}

void qc_port_yield(void) { SwitchToThread(); }

typedef struct {
  SRWLOCK lock;
  CONDITION_VARIABLE condition;
} windows_monitor;
_Static_assert(sizeof(windows_monitor) <= sizeof(qc_port_monitor), "a monitor needs more room");

static SRWLOCK *lock(qc_port_monitor *m) { return &((windows_monitor *)m)->lock; }
static CONDITION_VARIABLE *condition(qc_port_monitor *m) { return &((windows_monitor *)m)->condition; }

void qc_port_open(qc_port_monitor *monitor) {
  InitializeSRWLock(lock(monitor));
  InitializeConditionVariable(condition(monitor));
}

void qc_port_close(qc_port_monitor *monitor) {}

void qc_port_lock(qc_port_monitor *monitor) { AcquireSRWLockExclusive(lock(monitor)); }

void qc_port_unlock(qc_port_monitor *monitor) { ReleaseSRWLockExclusive(lock(monitor)); }

void qc_port_wait(qc_port_monitor *monitor) {
  SleepConditionVariableSRW(condition(monitor), lock(monitor), INFINITE, 0);
}

void qc_port_wake_all(qc_port_monitor *monitor) { WakeAllConditionVariable(condition(monitor)); }
