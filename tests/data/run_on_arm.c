// A program without a C library that runs one launch of a kernel on Arm Linux, one item after another.
//
// Its input is the number of items, the number of arguments, each argument's offset, and then the arguments'
// bytes. It writes all of that back, as the kernel left it.

typedef unsigned long size_t;
enum { READ = 63, WRITE = 64, EXIT = 93, MOST_BYTES = 1 << 28, MOST_ARGUMENTS = 256 };

void opencl_ffi_entry(char** arguments);

static _Alignas(128) size_t words[MOST_BYTES / sizeof(size_t)];
static size_t item;

size_t opencl_ffi_work_item(int question, unsigned axis) { return item; }

void* memset(char* to, int value, size_t count) {
  while (count--) to[count] = value;
  return to;
}

void* memcpy(char* to, const char* from, size_t count) {
  while (count--) to[count] = from[count];
  return to;
}

static long system_call(long number, long first, char* second, long third) {
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = first, x2 __asm__("x2") = third;
  register char* x1 __asm__("x1") = second;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
  return x0;
}

void _start(void) {
  char *bytes = (char*)words, *arguments[MOST_ARGUMENTS];
  long size = 0;
  for (long count; (count = system_call(READ, 0, bytes + size, MOST_BYTES - size)) > 0;) size += count;
  for (size_t i = 0; i < words[1]; i++) arguments[i] = bytes + words[2 + i];
  for (item = 0; item < words[0]; item++) opencl_ffi_entry(arguments);
  for (long done = 0; done < size;) done += system_call(WRITE, 1, bytes + done, size - done);
  system_call(EXIT, 0, 0, 0);
}
