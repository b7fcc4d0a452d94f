// An XLA FFI handler that does what InPlaceRunner does, without Python. native.py builds it,
// after team.c, and feeds it.
//
// The call's buffers are the operands, then the layer index if any operand is stacked, then the result.

#include <stdio.h>
#include <sys/mman.h>

#include "xla/ffi/api/c_api.h"

enum { READ_WRITE = 1, READ_ONLY = 4, USE_HOST_PTR = 8, BUCKETS = 4096 };

// `words` is the plan as native.py lays it out: operands, (bytes, layers) for each operand, result bytes,
// launches, and for each launch: kernel, copies for the team (0 for an ordinary launch), rank,
// global size[3], local size[3], arguments, and (position, buffer) for each argument.
typedef struct Plan {
  struct Plan* next;
  int64_t key;
  Team* team;
  int has_run;  // guarded by the team's `in_use`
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
  plan->has_run = 0;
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

static int launch_all(const size_t* word, Team* team, void** buffers, size_t count, int alone) {
  int status = 0;
  for (size_t left = *word++; left && !status; left--) {
    void* kernel = (void*)*word++;
    const size_t copies = *word++, rank = *word++, *global_size = word, *local_size = word + 3;
    word += 6;
    for (size_t arguments = *word++; arguments; arguments--, word += 2)
      if (!status) status = cl.set_argument(kernel, word[0], sizeof(void*), &buffers[word[1]]);
    if (status) break;
    status = copies ? run_copies(team, kernel, copies, buffers, count, alone)
                    : cl.enqueue(team->queue, kernel, rank, NULL, global_size, local_size, 0, NULL, NULL);
    launches++;
  }
  const int finished = cl.finish(team->queue);
  return status ? status : finished;
}

static int run(Plan* plan, XLA_FFI_CallFrame* frame) {
  const size_t* word = plan->words;
  void* context = plan->team->context;
  const size_t operands = *word++;
  void* buffers[operands + 1];
  size_t wrapped = 0;
  int status = 0;
  for (; wrapped < operands && !status; wrapped++, word += 2) {
    char* memory = memory_of(frame->args.args[wrapped]);
    if (word[1]) memory += word[0] * pick_layer(*(int32_t*)memory_of(frame->args.args[operands]), word[1]);
    buffers[wrapped] = cl.create_buffer(context, READ_ONLY | USE_HOST_PTR, word[0], memory, &status);
  }
  if (!status) {
    char* result = memory_of(frame->rets.rets[0]);
    prefer_huge_pages(result, *word);
    buffers[wrapped++] = cl.create_buffer(context, READ_WRITE | USE_HOST_PTR, *word++, result, &status);
  }
  if (!status) {
    pthread_mutex_lock(&plan->team->in_use);
    status = launch_all(word, plan->team, buffers, wrapped, !plan->has_run);
    plan->has_run |= !status;
    pthread_mutex_unlock(&plan->team->in_use);
  }
  while (wrapped--)
    if (buffers[wrapped]) cl.release_buffer(buffers[wrapped]);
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
  Plan* plan = plans[key % BUCKETS];
  while (plan && plan->key != key) plan = plan->next;
  if (!plan) return fail(frame, "This executable was compiled in another process. Trace the function again.");
  const int status = run(plan, frame);
  if (!status) return NULL;
  char message[64];
  snprintf(message, sizeof message, "An OpenCL launch failed with status %d.", status);
  return fail(frame, message);
}
