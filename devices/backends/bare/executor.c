/* Runs kernels for an agent on another machine, which talks to it on standard input and output.
 *
 * It decides nothing: the agent checks outputs and chooses what to time. A kernel that crashes takes this
 * process with it, and the agent reads the signal from the exit status.
 *
 * Every number on the wire is a little-endian 64-bit word. A request is a `struct request`, followed by a
 * payload where one is described below. connection.py is the other end, and both are always of one release.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum operation {
    ALLOCATE, /* size; answers with the address of zeroed memory, or 0 */
    RELEASE,  /* address, size */
    WRITE,    /* address, size; the payload goes there */
    READ,     /* address, size; answers with those bytes */
    POISON,   /* address, size; sets every bit */
    PROTECT,  /* address, size; makes it read-only */
    LOAD,     /* size; the payload is a shared library. Answers with its address, or with 0 and a text */
    UNLOAD,   /* address of a library */
    FIND,     /* address of a library, size; the payload is a function's name. Answers with its address */
    TIME,     /* address of a function, size; the payload is a `struct call`. Answers with nanoseconds, or a fault negated */
    READ_FILE, /* size; the payload is a path. Answers with a text, which is empty if there is no such file */
    PIN,      /* size; the payload is a mask of the cores to run kernels on */
    OPEN_COUNTER, /* a label, size; the payload is a perf_event_attr. Opens it on each thread. Answers with errno, or 0 */
    CLOSE_COUNTERS /* answers with the number of counters, and the `gains` of each during the TIME requests since */
};

struct request {
    uint64_t operation, address, size;
};

struct call {
    uint64_t calls, threads, workspace, argument_count, shape_count, region_count;
    /* The arguments' addresses; the shapes; an address and a size for each region to flush before each call. */
    uint64_t words[];
};

struct library {
    void *handle;
    int file;
};

/* One counter on one thread. A reading is its count, and the times for which it was wanted and was counting. */
struct counter {
    int file;
    uint64_t before[3];
    struct { uint64_t label, reading[3]; } gains;
};

/* These come from the IR in runtime/cpu/native, and runtime/module/manifest.py explains the context. */
struct context {
    void (*parallel_for)(const struct context *, void *task, void *closure, int64_t count);
    void *workspace;
    int64_t threads;
    void *pool;
};
struct region {
    void *start;
    int64_t bytes;
};
void kf_parallel_for(const struct context *, void *task, void *closure, int64_t count);
int64_t kf_time(void *kernel, void **arguments, const void *shapes, const struct context *, int64_t calls);
int64_t kf_time_flushed(void *kernel, void **arguments, const void *shapes, const struct context *, int64_t calls,
                        const struct region *regions, int64_t count);

static void *pointer(uint64_t address) { return (void *)(uintptr_t)address; }

static void receive(void *data, size_t size) {
    if (fread(data, 1, size, stdin) != size) _exit(0);
}

/* The caller frees it. It ends with a zero, in case it is a name. */
static void *receive_payload(size_t size) {
    void *payload = calloc(size + 1, 1);
    if (!payload) abort();
    receive(payload, size);
    return payload;
}

static void send_word(uint64_t word) { fwrite(&word, sizeof word, 1, stdout); }

static void send_text(const char *text, size_t size) {
    send_word(size);
    fwrite(text, 1, size, stdout);
}

static uint64_t allocate(uint64_t size) {
    if (size > SIZE_MAX) return 0;
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    return start == MAP_FAILED ? 0 : (uintptr_t)start;
}

/* The library's file is in memory, so nothing is left behind however this process ends. It stays open while
 * the library is loaded, because dlopen would take another with the same path for this one. */
static void load(size_t size) {
    char *image = receive_payload(size), path[32];
    struct library library = {NULL, syscall(SYS_memfd_create, "kernel", 0)};
    const char *problem = "cannot make a file in memory";
    if (library.file >= 0 && write(library.file, image, size) == (ssize_t)size) {
        snprintf(path, sizeof path, "/proc/self/fd/%d", library.file);
        library.handle = dlopen(path, RTLD_NOW);
        problem = library.handle ? NULL : dlerror();
    }
    free(image);
    if (problem) {
        close(library.file);
        send_word(0);
        send_text(problem, strlen(problem));
        return;
    }
    struct library *kept = malloc(sizeof library);
    *kept = library;
    send_word((uintptr_t)kept);
}

static void unload(struct library *library) {
    dlclose(library->handle);
    close(library->file);
    free(library);
}

static void find(const struct library *library, size_t size) {
    char *name = receive_payload(size);
    send_word((uintptr_t)dlsym(library->handle, name));
    free(name);
}

static struct counter *counters;
static size_t counter_count;
static int (*counted_function)(void **arguments, void *shapes, const struct context *);

static void close_counters_from(size_t first) {
    while (counter_count > first) close(counters[--counter_count].file);
}

static void open_counter(uint64_t label, size_t size) {
    void *attributes = receive_payload(size);
    size_t first = counter_count;
    DIR *threads = opendir("/proc/self/task");
    int error = threads ? 0 : errno;
    for (struct dirent *entry; !error && (entry = readdir(threads));) {
        if (entry->d_name[0] == '.') continue;
        int file = syscall(SYS_perf_event_open, attributes, atol(entry->d_name), -1L, -1L, 0L);
        if (file < 0) {
            error = errno;
            close_counters_from(first);
        } else {
            if (!(counters = realloc(counters, (counter_count + 1) * sizeof *counters))) abort();
            counters[counter_count++] = (struct counter){.file = file, .gains.label = label};
        }
    }
    if (threads) closedir(threads);
    free(attributes);
    send_word(error);
}

static void read_counters(int is_end) {
    for (struct counter *each = counters; each < counters + counter_count; each++) {
        uint64_t now[3] = {0};
        if (read(each->file, now, sizeof now) != sizeof now) abort();
        for (int i = 0; i < 3; i++) {
            if (is_end) each->gains.reading[i] += now[i] - each->before[i];
            each->before[i] = now[i];
        }
    }
}

/* The timing loop flushes and then calls this, so the flushing is not counted. */
static int counted_call(void **arguments, void *shapes, const struct context *context) {
    read_counters(0);
    int fault = counted_function(arguments, shapes, context);
    read_counters(1);
    return fault;
}

static void send_counters(void) {
    send_word(counter_count);
    for (size_t i = 0; i < counter_count; i++) fwrite(&counters[i].gains, sizeof counters[i].gains, 1, stdout);
    close_counters_from(0);
}

static void time_calls(void *function, size_t size) {
    struct call *call = receive_payload(size);
    struct context context = {kf_parallel_for, pointer(call->workspace), call->threads, NULL};
    void *arguments[call->argument_count];
    struct region regions[call->region_count + 1];
    const uint64_t *word = call->words;
    for (size_t i = 0; i < call->argument_count; i++) arguments[i] = pointer(*word++);
    const uint64_t *shapes = word;
    word += call->shape_count;
    for (size_t i = 0; i < call->region_count; i++, word += 2)
        regions[i] = (struct region){pointer(word[0]), word[1]};
    if (call->region_count) {
        counted_function = function;
        if (counter_count) function = counted_call;
        send_word(kf_time_flushed(function, arguments, shapes, &context, call->calls, regions, call->region_count));
    } else {
        read_counters(0);
        int64_t nanoseconds = kf_time(function, arguments, shapes, &context, call->calls);
        read_counters(1);
        send_word(nanoseconds);
    }
    free(call);
}

static void read_file(size_t size) {
    static char text[1 << 18];
    char *path = receive_payload(size);
    FILE *file = fopen(path, "r");
    send_text(text, file ? fread(text, 1, sizeof text, file) : 0);
    if (file) fclose(file);
    free(path);
}

/* The pool's threads start later, and inherit the mask. */
static void pin(size_t size) {
    cpu_set_t *cores = receive_payload(size);
    sched_setaffinity(0, size, cores);
    free(cores);
}

#ifdef __riscv
static sigjmp_buf trapped;
static void on_illegal_instruction(int number) { siglongjmp(trapped, number); }

/* The bytes in a vector register, or 0. AT_HWCAP cannot be trusted: old emulators leave V out, and
 * some boards claim it for an incompatible draft. So this tries an instruction that only V 1.0 has. */
static unsigned long vector_bytes(void) {
    volatile unsigned long bytes = 0;
    signal(SIGILL, on_illegal_instruction);
    if (!sigsetjmp(trapped, 1)) {
        unsigned long vlenb;
        __asm__ volatile(".word 0xc0007057 # vsetivli zero, 0, e8, m1\n csrr %0, 0xc22" : "=r"(vlenb));
        bytes = vlenb;
    }
    signal(SIGILL, SIG_DFL);
    return bytes;
}
#else
static unsigned long vector_bytes(void) { return 0; }
#endif

/* The marker lets the agent skip whatever a login script has printed. */
static void greet(void) {
    cpu_set_t cores;
    fputs("\nkernelfarm executor\n", stdout);
    send_word(sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores));
    send_word(getauxval(AT_HWCAP));
    send_word(getauxval(AT_HWCAP2));
    send_word(vector_bytes());
}

/* The agent stops a kernel that hangs by closing the connection. */
static void *exit_on_hang_up(void *unused) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLRDHUP};
    while (poll(&input, 1, -1) < 1) continue;
    _exit(0);
}

static void serve(struct request request) {
    void *address = pointer(request.address);
    switch (request.operation) {
    case ALLOCATE: send_word(allocate(request.size)); break;
    case RELEASE: munmap(address, request.size); break;
    case WRITE: receive(address, request.size); break;
    case READ: fwrite(address, 1, request.size, stdout); break;
    case POISON: memset(address, 0xff, request.size); break;
    case PROTECT: mprotect(address, request.size, PROT_READ); break;
    case LOAD: load(request.size); break;
    case UNLOAD: unload(address); break;
    case FIND: find(address, request.size); break;
    case TIME: time_calls(address, request.size); break;
    case READ_FILE: read_file(request.size); break;
    case PIN: pin(request.size); break;
    case OPEN_COUNTER: open_counter(request.address, request.size); break;
    case CLOSE_COUNTERS: send_counters(); break;
    default: abort();
    }
}

int main(int count, char **words) {
    pthread_t watchdog;
    if (count > 1 && !strcmp(words[1], "--remove-self")) unlink(words[0]);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); /* A core dump would hold a client's data. */
    if (!dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL) || pthread_create(&watchdog, NULL, exit_on_hang_up, NULL)) {
        fputs("the executor cannot load libm.so.6 or start a thread\n", stderr);
        return 1;
    }
    greet();
    for (;;) {
        struct request request;
        fflush(stdout);
        receive(&request, sizeof request);
        serve(request);
    }
}
