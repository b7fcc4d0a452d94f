// Follows opencl_ffi/team.c, and gives a team jobs of plain writes from two callers, for ThreadSanitizer to watch.

enum { MOST_COPIES = 4, ROUNDS = 2000 };

static int add_one(const void* counts, int copy, void* queue) {
  ((int*)counts)[copy]++;
  sched_yield();  // This lets a helper claim a copy, even on one core.
  return 0;
}

static void* give_jobs(void* team) {
  for (int round = 0; round < ROUNDS; round++) {
    int counts[MOST_COPIES] = {0}, copies = 1 + round % MOST_COPIES;
    pthread_mutex_lock(&((Team*)team)->in_use);
    run_copies(team, add_one, counts, copies);
    pthread_mutex_unlock(&((Team*)team)->in_use);
    for (int copy = 0; copy < MOST_COPIES; copy++)
      if (counts[copy] != (copy < copies)) abort();
    if (round % 100 == 0) usleep(1000);  // The helpers fall asleep.
  }
  return NULL;
}

int main(void) {
  Team* team = opencl_ffi_new_team(NULL, NULL, NULL);
  pthread_t other;
  pthread_create(&other, NULL, give_jobs, team);
  give_jobs(team);
  return pthread_join(other, NULL);
}
