// An XLA FFI handler that does what InPlaceRunner does, without Python. native.py builds it,
// after team.c, and feeds it.
//
// The call's buffers are the operands, then the layer index if any operand is stacked, then the result.
// Kernels get them as shared virtual memory pointers. OpenCL buffers would cost allocations and locks on
// every call, and PoCL crashes if two threads make the first use of one buffer at once.
//
// The plan is the call's attribute, so it is freed with its executable. Only kernels are kept here.
//
// The built-in device's kernels are functions, which call back into this library. So it is loaded globally, and
// all that it exports starts with "opencl_ffi_".

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "xla/ffi/api/c_api.h"

enum { BUCKETS = 4096, HUGE_PAGE = 2 << 20, CACHE_CHECK_NANOSECONDS = 20000000 };

// The attribute is a Plan, a Stack for each operand, each Launch, and the bytes of constants and scalars.
typedef struct {
  int64_t operands, launches, result_bytes, scratch_bytes, data_bytes;
} Plan;

typedef struct {
  int64_t layer_bytes, layers;  // no layers if the operand is not stacked
} Stack;

// A place in an operand, the result or the arena, which are numbered in that order.
typedef struct {
  int64_t buffer, offset, scalar_bytes;  // the kernel gets the bytes there, or with none, their address
} Argument;

typedef struct {
  size_t rank, global_size[3], local_size[3];
} Grid;

typedef struct {
  int64_t kernel_key, arguments;
  size_t first_id;  // of an anonymous launch's copies, or 0. PoCL would compile an offset of 0 separately
  Grid grid;
  Argument argument[];
} Launch;

typedef struct Kernel {
  struct Kernel* next;
  int64_t key;
  Team* team;
  int is_compiled, copies;
  void* handles[];  // one for each copy, so that threads share nothing: an OpenCL kernel, or an Entry
} Kernel;

static Kernel* _Atomic kernels[BUCKETS];
static atomic_long launches;
static atomic_int forked, closed;
static char* cache_folder;
static size_t least_free_bytes;

static void note_fork(void) { forked = 1; }

// The driver takes itself apart when the process exits, while XLA's threads may go on. So this runs first. It waits
// for the running plans, and lets no other start.
static void close_teams(void) {
  closed = 1;
  for (Team* team = teams; team && !forked; team = team->next) {
    pthread_mutex_lock(&team->in_use);
    pthread_mutex_unlock(&team->in_use);
  }
}

void opencl_ffi_set_up(void** entry_points, const char* folder, size_t free_bytes) {
  memcpy(&cl, entry_points, sizeof cl);
  cache_folder = strdup(folder);
  least_free_bytes = free_bytes;
  pthread_atfork(NULL, NULL, note_fork);
  atexit(close_teams);
}

// One thread adds kernels at a time. They are never removed, so readers need no lock.
void opencl_ffi_add_kernel(int64_t key, Team* team, void** handles, int copies, _Bool is_compiled) {
  Kernel* kernel = malloc(sizeof *kernel + copies * sizeof *handles);
  *kernel = (Kernel){kernels[key % BUCKETS], key, team, is_compiled, copies};
  memcpy(kernel->handles, handles, copies * sizeof *handles);
  kernels[key % BUCKETS] = kernel;
}

static Kernel* find_kernel(int64_t key) {
  Kernel* kernel = kernels[key % BUCKETS];
  while (kernel && kernel->key != key) kernel = kernel->next;
  return kernel;
}

long opencl_ffi_launch_count(void) { return launches; }

// malloc maps a large block afresh each time, and touching it page by page is slower than computing it.
// A smaller result is often part of such a block: XLA allocates all of a call's temporaries as one.
static void prefer_huge_pages(char* memory, size_t bytes) {
#ifdef MADV_HUGEPAGE
  const size_t skipped = -(uintptr_t)memory % HUGE_PAGE;
  madvise(memory + skipped, (bytes - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

static int grow_arena(Team* team, size_t bytes) {
  if (bytes <= team->arena_bytes) return 1;
  void* memory;
  bytes += -bytes % HUGE_PAGE;
  if (posix_memalign(&memory, HUGE_PAGE, bytes)) return 0;
  prefer_huge_pages(memory, bytes);
  free(team->arena);
  team->arena = memory;
  team->arena_bytes = bytes;
  return 1;
}

// Whether the arena now holds `bytes`.
int opencl_ffi_reserve(Team* team, size_t bytes) {
  if (bytes <= team->arena_bytes) return 1;
  pthread_mutex_lock(&team->in_use);
  const int has_room = grow_arena(team, bytes);
  pthread_mutex_unlock(&team->in_use);
  return has_room;
}

// PoCL links a kernel in its cache folder at the first launch, and again once it has unloaded it. It ends
// the process if the folder is gone or full. This restores the folder, and says whether it has room.
static int mend_cache(void) {
  struct statvfs disk;
  if (statvfs(cache_folder, &disk) && errno == ENOENT) {
    char path[strlen(cache_folder) + 2];
    sprintf(path, "%s/", cache_folder);
    for (char* slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
      *slash = 0;
      mkdir(path, 0700);
    }
  }
  struct rlimit file_bytes;
  if (!getrlimit(RLIMIT_FSIZE, &file_bytes) && file_bytes.rlim_cur < least_free_bytes) return 0;
  return !statvfs(cache_folder, &disk) && (!disk.f_blocks || disk.f_bavail * disk.f_frsize >= least_free_bytes);
}

static int may_launch(const Kernel* kernel) {
  if (!kernel->team->context) return 1;
  const int64_t now = nanoseconds();
  if (kernel->is_compiled && now < kernel->team->next_cache_check) return 1;
  kernel->team->next_cache_check = now + CACHE_CHECK_NANOSECONDS;
  return mend_cache() || kernel->is_compiled;
}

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

typedef struct {
  const Launch* launch;
  const Kernel* kernel;
  char** buffers;
} Job;

// Runs one work-item of a kernel of the built-in device, given the address of each argument.
typedef void Entry(char** arguments);

static _Thread_local struct {
  const Grid* grid;
  size_t id[3];
} item;

// For builtin.h: the running item's global id, its grid's size, or its group's size.
size_t opencl_ffi_work_item(int question, unsigned axis) {
  if (axis > 2) return question > 0;
  return question == 0 ? item.id[axis] : question == 1 ? item.grid->global_size[axis] : item.grid->local_size[axis];
}

// XLA's threads take subnormals for zero, and a helper inherits the mode of whichever thread started it. With the
// same mode for all, a result does not depend on which thread computed it.
#if defined(__x86_64__)
enum { FLUSH_SUBNORMALS = 0x8040 };
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
enum { FLUSH_SUBNORMALS = 1 << 24 };
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else  // There is no built-in device on other CPUs.
enum { FLUSH_SUBNORMALS };
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) {}
#endif

// Runs share number `copy` of the grid's items, of `copies` nearly equal ones.
void opencl_ffi_run_items(Entry* entry, char** arguments, const Grid* grid, size_t copy, size_t copies) {
  const size_t width = grid->global_size[0], height = grid->global_size[1];
  const size_t items = width * height * grid->global_size[2];
  const uint64_t mode = float_mode();
  set_float_mode(mode | FLUSH_SUBNORMALS);
  item.grid = grid;
  for (size_t at = items * copy / copies; at < items * (copy + 1) / copies; at++) {
    item.id[0] = at % width, item.id[1] = at / width % height, item.id[2] = at / width / height;
    entry(arguments);
  }
  set_float_mode(mode);
}

static int call_copy(const void* pointer, int copy, void* no_queue) {
  const Job* job = pointer;
  const Launch* launch = job->launch;
  char* places[launch->arguments];
  for (int i = 0; i < launch->arguments; i++)
    places[i] = job->buffers[launch->argument[i].buffer] + launch->argument[i].offset;
  opencl_ffi_run_items((Entry*)job->kernel->handles[copy], places, &launch->grid, copy, job->kernel->copies);
  return 0;
}

static int enqueue_copy(const void* pointer, int copy, void* queue) {
  const Job* job = pointer;
  const Launch* launch = job->launch;
  const Grid* grid = &launch->grid;
  void* kernel = job->kernel->handles[copy];
  int status = 0;
  for (int position = 0; position < launch->arguments && !status; position++) {
    const Argument* argument = launch->argument + position;
    const char* place = job->buffers[argument->buffer] + argument->offset;
    status = argument->scalar_bytes ? cl.set_value(kernel, position, argument->scalar_bytes, place)
                                    : cl.set_pointer(kernel, position, place);
  }
  const size_t offset[3] = {launch->first_id + copy};
  if (!status)
    status = cl.enqueue(queue, kernel, grid->rank, offset, grid->global_size, grid->local_size, 0, NULL, NULL);
  return status ? status : cl.finish(queue);
}

#define FROM_ANOTHER_PROCESS                                                                              \
  "This executable was compiled in another process, which kept its OpenCL kernels. Trace the function " \
  "again here, or compile it with backend=\"reference\", which can be exported."

// The caller holds the team's `in_use`.
static XLA_FFI_Error* run(XLA_FFI_CallFrame* frame, const Plan* plan, const char* data, Team* team) {
  if (closed) return fail(frame, "The process is exiting.");
  if (!grow_arena(team, plan->scratch_bytes + plan->data_bytes))
    return fail(frame, "There is not enough memory for an OpenCL kernel's scratch.");
  memcpy(team->arena + plan->scratch_bytes, data, plan->data_bytes);
  const Stack* stack = (const Stack*)(plan + 1);
  char* buffers[plan->operands + 2];
  for (int i = 0; i < plan->operands; i++, stack++) {
    buffers[i] = memory_of(frame->args.args[i]);
    if (stack->layers)
      buffers[i] += stack->layer_bytes * pick_layer(*(int32_t*)memory_of(frame->args.args[plan->operands]), stack->layers);
  }
  buffers[plan->operands] = memory_of(frame->rets.rets[0]);
  buffers[plan->operands + 1] = team->arena;
  if (plan->result_bytes >= 2 * HUGE_PAGE) prefer_huge_pages(buffers[plan->operands], plan->result_bytes);
  const Launch* launch = (const Launch*)stack;
  for (int left = plan->launches; left; left--, launch = (const Launch*)(launch->argument + launch->arguments)) {
    Kernel* kernel = find_kernel(launch->kernel_key);
    if (!kernel) return fail(frame, FROM_ANOTHER_PROCESS);
    if (!may_launch(kernel))
      return fail(frame, "The disk of the kernel cache is full. Make room, or set OPENCL_FFI_CACHE to another folder.");
    const Job job = {launch, kernel, buffers};
    const int status = run_copies(team, team->context ? enqueue_copy : call_copy, &job, kernel->copies);
    if (status) {
      char message[64];
      snprintf(message, sizeof message, "An OpenCL launch failed with status %d.", status);
      return fail(frame, message);
    }
    if (!kernel->is_compiled) kernel->is_compiled = 1;
    launches++;
  }
  return NULL;
}

XLA_FFI_Error* opencl_ffi_run_plan(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version =
        (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  if (forked) return fail(frame, "OpenCL does not survive a fork. Start workers with the \"spawn\" method.");
  const XLA_FFI_Array* words = frame->attrs.attrs[0];
  const Plan* plan = words->data;
  const Kernel* first = find_kernel(((const Launch*)((const Stack*)(plan + 1) + plan->operands))->kernel_key);
  if (!first) return fail(frame, FROM_ANOTHER_PROCESS);
  pthread_mutex_lock(&first->team->in_use);
  XLA_FFI_Error* error = run(frame, plan, (const char*)((const int64_t*)plan + words->size) - plan->data_bytes, first->team);
  pthread_mutex_unlock(&first->team->in_use);
  return error;
}
