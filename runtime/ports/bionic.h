/* The little that the ports use of 64-bit Android's C library, whose headers Zig does not ship. */
#ifndef QCOMPILE_BIONIC_H
#define QCOMPILE_BIONIC_H

#include <stddef.h>

enum { PROT_READ = 1, PROT_WRITE = 2, MAP_PRIVATE = 2, MAP_ANONYMOUS = 0x20, MADV_HUGEPAGE = 14 };
enum { AT_PAGESZ = 6, AT_HWCAP = 16, AT_HWCAP2 = 26, SIG_SETMASK = 2 };
#define MAP_FAILED ((void *)-1)

/* Each is at least as large as the library's own. */
typedef long pthread_t;
typedef struct {
  long words[6];
} pthread_mutex_t, pthread_cond_t;
typedef struct {
  long words[16];
} sigset_t;

void *mmap(void *address, size_t bytes, int protection, int flags, int file, long offset);
int munmap(void *address, size_t bytes);
int madvise(void *address, size_t bytes, int advice);
unsigned long getauxval(unsigned long type);
int getpid(void);
int sched_yield(void);
int sigfillset(sigset_t *set);
int pthread_sigmask(int how, const sigset_t *set, sigset_t *previous);
int pthread_create(pthread_t *thread, const void *attributes, void *(*enter)(void *), void *argument);
int pthread_join(pthread_t thread, void **result);
int pthread_mutex_init(pthread_mutex_t *mutex, const void *attributes);
int pthread_mutex_destroy(pthread_mutex_t *mutex);
int pthread_mutex_lock(pthread_mutex_t *mutex);
int pthread_mutex_unlock(pthread_mutex_t *mutex);
int pthread_cond_init(pthread_cond_t *condition, const void *attributes);
int pthread_cond_destroy(pthread_cond_t *condition);
int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *mutex);
int pthread_cond_broadcast(pthread_cond_t *condition);

#endif
