// A team of threads that run copies of a one-item kernel at once, each on its own command queue.
//
// PoCL's threaded device sleeps between launches, and waking it takes longer than a small layer does.
// Its inline device runs a kernel in whichever thread enqueues it. So the calling thread starts on the
// work at once, and helpers, which stay awake for a moment after each launch, join in as they can.
// The built-in device's team has no context and no queues, since its kernels are plain functions.
//
// Every atomic here is sequentially consistent, so Arm's weaker order changes nothing. A job's plain fields are
// written before `unclaimed` is set, and read only by a thread that has since lowered it. The caller touches them
// again only after it has seen `unfinished` reach zero.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { ASLEEP = -1, AWAKE_NANOSECONDS = 300000, HELPER_STACK_BYTES = 8 << 20 };

// The OpenCL entry points, from the loader that pyopencl uses, in the order of native.py.
static struct {
  int (*set_value)(void* kernel, unsigned position, size_t bytes, const void* value);
  int (*set_pointer)(void* kernel, unsigned position, const void* memory);
  int (*enqueue)(void* queue, void* kernel, unsigned rank, const size_t* offset, const size_t* global_size,
                 const size_t* local_size, unsigned waits, const void* wait_list, void* event);
  int (*finish)(void* queue);
  void* (*create_queue)(void* context, void* device, uint64_t properties, int* status);
} cl;

// Runs one copy of a job to its end, and returns an OpenCL status.
typedef int RunCopy(const void* job, int copy, void* queue);

typedef struct Helper {
  struct Helper* next;
  struct Team* team;
  pthread_t thread;
  atomic_int core;  // where it last ran, or ASLEEP
  int number, avoided_core;
} Helper;

typedef struct Team {
  struct Team* next;
  void *context, *device, *queue;
  pthread_mutex_t in_use;  // held by the caller for a whole plan, since plans share the arena
  char* arena;             // the running plan's scratch, constants and scalars
  atomic_size_t arena_bytes;
  int64_t next_cache_check;
  RunCopy* run_copy;
  const void* job;
  int copies;
  atomic_char* is_taken;  // for each copy
  atomic_int unclaimed, unfinished, status;
  int helpers;
  Helper* first_helper;
  atomic_int sleepers;
  pthread_mutex_t sleep;
  pthread_cond_t wake;
} Team;

static Team* _Atomic teams;

// One thread adds teams at a time.
Team* opencl_ffi_new_team(void* context, void* device, void* queue) {
  Team* team = malloc(sizeof *team);
  *team = (Team){.next = teams, .context = context, .device = device, .queue = queue};
  pthread_mutex_init(&team->in_use, NULL);
  pthread_mutex_init(&team->sleep, NULL);
  pthread_cond_init(&team->wake, NULL);
  return teams = team;
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

#ifdef __linux__
#define current_core sched_getcpu

// Linux likes to wake a thread on its waker's core, above all in a virtual machine, and leaves it there
// for milliseconds. Two threads on one core are no faster than one.
static void keep_helpers_off_this_core(Team* team) {
  const int core = current_core();
  cpu_set_t others;
  for (Helper* helper = team->first_helper; helper; helper = helper->next) {
    if (helper->avoided_core == core || (helper->core != core && helper->core != ASLEEP)) continue;
    helper->avoided_core = core;
    if (sched_getaffinity(getpid(), sizeof others, &others)) return;
    CPU_CLR(core, &others);
    pthread_setaffinity_np(helper->thread, sizeof others, &others);  // fails harmlessly if none is left
  }
}
#else
static int current_core(void) { return 0; }
static void keep_helpers_off_this_core(Team* team) {}
#endif

// Runs copies until none is left to claim, starting with this thread's `own` if that is free.
static void take_part(Team* team, void* queue, int own) {
  for (int left = team->unclaimed; left > 0; left = team->unclaimed) {
    if (!atomic_compare_exchange_weak(&team->unclaimed, &left, left - 1)) continue;
    int copy = own % team->copies;
    while (atomic_exchange(team->is_taken + copy, 1)) copy = (copy + 1) % team->copies;
    const int status = team->run_copy(team->job, copy, queue);
    if (status) team->status = status;
    team->unfinished--;
  }
}

static void* help(void* argument) {
  Helper* self = argument;
  Team* team = self->team;
  int status = 0;
  void* queue = team->context ? cl.create_queue(team->context, team->device, 0, &status) : NULL;
  while (status) pause();  // its handle must stay valid
  for (;;) {
    const int64_t bedtime = nanoseconds() + AWAKE_NANOSECONDS;
    do {
      if (self->core != current_core()) self->core = current_core();
    } while (!team->unclaimed && nanoseconds() < bedtime && !sched_yield());  // XLA's threads come first
    if (!team->unclaimed) {
      self->core = ASLEEP;
      pthread_mutex_lock(&team->sleep);
      team->sleepers++;
      if (!team->unclaimed) pthread_cond_wait(&team->wake, &team->sleep);
      team->sleepers--;
      pthread_mutex_unlock(&team->sleep);
    }
    take_part(team, queue, self->number);
  }
  return NULL;
}

// A helper that cannot be started is no fault: the others run its copies.
static void add_helper(Team* team) {
  Helper* helper = malloc(sizeof *helper);
  *helper = (Helper){.next = team->first_helper, .team = team, .core = ASLEEP, .avoided_core = -1};
  helper->number = team->helpers + 1;
  pthread_attr_t attributes;
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGFPE);  // PoCL handles division by zero itself
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, HELPER_STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // Ctrl-C belongs to Python's main thread
  if (pthread_create(&helper->thread, &attributes, help, helper))
    free(helper);
  else
    team->first_helper = helper;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  team->helpers++;
}

// Returns when all copies have finished. The caller holds `in_use`.
static int run_copies(Team* team, RunCopy* run_copy, const void* job, int copies) {
  if (copies == 1) return run_copy(job, 0, team->queue);
  while (team->helpers < copies - 1) add_helper(team);
  keep_helpers_off_this_core(team);
  atomic_char is_taken[copies];
  memset(is_taken, 0, sizeof is_taken);
  team->is_taken = is_taken;
  team->copies = copies;
  team->run_copy = run_copy;
  team->job = job;
  team->status = 0;
  team->unfinished = copies;
  team->unclaimed = copies;
  if (team->sleepers > team->helpers - (copies - 1)) {
    pthread_mutex_lock(&team->sleep);
    pthread_cond_broadcast(&team->wake);
    pthread_mutex_unlock(&team->sleep);
  }
  take_part(team, team->queue, 0);
  while (team->unfinished) sched_yield();
  return team->status;
}
