// An XLA FFI handler that does what InPlaceRunner does, without Python. native.py builds it,
// after team.c, and feeds it.
//
// The call's buffers are the operands, then the layer index if any operand is stacked, then the result.
// Kernels get them as shared virtual memory pointers. OpenCL buffers would cost allocations and locks on
// every call, and PoCL crashes if two threads make the first use of one buffer at once.

#include <stdio.h>
#include <sys/mman.h>

#include "xla/ffi/api/c_api.h"

enum { BUCKETS = 4096 };

// `words` is the plan as native.py lays it out: operands, (bytes, layers) for each operand, result bytes,
// launches, and then each Launch.
typedef struct Plan {
  struct Plan* next;
  int64_t key;
  Team* team;
  size_t words[];
} Plan;

static Plan* _Atomic plans[BUCKETS];
static atomic_long launches;
static int forked;

static void note_fork(void) { forked = 1; }

void set_entry_points(void** entry_points) {
  memcpy(&cl, entry_points, sizeof cl);
  pthread_atfork(NULL, NULL, note_fork);
}

// One thread adds plans at a time. They are never removed, so readers need no lock.
void add_plan(int64_t key, Team* team, const size_t* words, size_t count) {
  Plan* plan = malloc(sizeof *plan + count * sizeof *words);
  plan->next = plans[key % BUCKETS];
  plan->key = key;
  plan->team = team;
  memcpy(plan->words, words, count * sizeof *words);
  plans[key % BUCKETS] = plan;
}

long launch_count(void) { return launches; }

static XLA_FFI_Error* fail(XLA_FFI_CallFrame* frame, const char* message) {
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message,
                                     XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&error);
}

static char* memory_of(void* buffer) { return ((XLA_FFI_Buffer*)buffer)->data; }

static size_t pick_layer(int64_t index, int64_t layers) {
  if (index < 0) index += layers;
  return index < 0 ? 0 : index >= layers ? layers - 1 : index;
}

// malloc maps a block this large afresh each time, and touching it page by page is slower than computing it.
static void prefer_huge_pages(char* memory, size_t bytes) {
#ifdef MADV_HUGEPAGE
  const size_t page = 2 << 20, skipped = -(uintptr_t)memory % page;
  if (bytes >= 32 << 20) madvise(memory + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

typedef struct {
  size_t rank, global_size[3], local_size[3];
  size_t copies, arguments;
  size_t rest[];  // a kernel for each copy, so that threads share nothing, then (position, buffer) pairs
} Launch;

typedef struct {
  const Launch* launch;
  char** buffers;
} Job;

static int run_copy(const void* argument, int copy, void* queue) {
  const Job* job = argument;
  const Launch* launch = job->launch;
  void* kernel = (void*)launch->rest[copy];
  const size_t* pair = launch->rest + launch->copies;
  int status = 0;
  for (size_t left = launch->arguments; left && !status; left--, pair += 2)
    status = cl.set_pointer(kernel, pair[0], job->buffers[pair[1]]);
  if (!status)
    status = cl.enqueue(queue, kernel, launch->rank, NULL, launch->global_size, launch->local_size, 0, NULL, NULL);
  return status ? status : cl.finish(queue);
}

static int run(const Plan* plan, XLA_FFI_CallFrame* frame) {
  const size_t* word = plan->words;
  const size_t operands = *word++;
  char* buffers[operands + 1];
  for (size_t i = 0; i < operands; i++, word += 2) {
    buffers[i] = memory_of(frame->args.args[i]);
    if (word[1]) buffers[i] += word[0] * pick_layer(*(int32_t*)memory_of(frame->args.args[operands]), word[1]);
  }
  buffers[operands] = memory_of(frame->rets.rets[0]);
  prefer_huge_pages(buffers[operands], *word++);
  int status = 0;
  pthread_mutex_lock(&plan->team->in_use);
  for (size_t left = *word++; left && !status; left--) {
    const Job job = {(const Launch*)word, buffers};
    status = run_copies(plan->team, run_copy, &job, job.launch->copies);
    launches++;
    word = job.launch->rest + job.launch->copies + 2 * job.launch->arguments;
  }
  pthread_mutex_unlock(&plan->team->in_use);
  return status;
}

XLA_FFI_Error* run_plan(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version =
        (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  if (forked) return fail(frame, "OpenCL does not survive a fork. Start workers with the \"spawn\" method.");
  const int64_t key = *(int64_t*)((XLA_FFI_Scalar*)frame->attrs.attrs[0])->value;
  const Plan* plan = plans[key % BUCKETS];
  while (plan && plan->key != key) plan = plan->next;
  if (!plan) return fail(frame, "This executable was compiled in another process. Trace the function again.");
  const int status = run(plan, frame);
  if (!status) return NULL;
  char message[64];
  snprintf(message, sizeof message, "An OpenCL launch failed with status %d.", status);
  return fail(frame, message);
}
