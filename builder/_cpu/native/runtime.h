// What all kernels share: their registration as custom ops, the check of their inputs, and their division into tasks.

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

// onnxruntime's wheel has no header. Its C API is a table that only grows at the end, so these positions stay.
enum { API_VERSION = 17, INVALID_ARGUMENT = 2 };
typedef void *Status;
static void *const *api;
#define ORT(position, ...) ((Status(*)(__VA_ARGS__))api[position])
#define CreateStatus ORT(0, int, const char *)
#define CreateCustomOpDomain ORT(26, const char *, void **)
#define CustomOpDomain_Add ORT(27, void *, const void *)
#define AddCustomOpDomain ORT(28, void *, void *)
#define GetTensorMutableData ORT(51, void *, char **)
#define GetDimensionsCount ORT(61, void *, size_t *)
#define GetDimensions ORT(62, void *, int64_t *, size_t)
#define GetTensorTypeAndShape ORT(65, void *, void **)
#define KernelContext_GetInput ORT(90, void *, size_t, void **)
#define KernelContext_GetOutput ORT(91, void *, size_t, const int64_t *, size_t, void **)
#define ReleaseTensorTypeAndShapeInfo ((void (*)(void *))api[99])
#define KernelContext_ParallelFor ORT(274, void *, void (*)(void *, size_t), size_t, size_t, void *)
#define TRY(call) do { Status failure = (call); if (failure) return failure; } while (0)

enum { MAX_RANK = 8, MAX_TASKS = 64, ACCESSES_PER_TASK = 16384, CACHE_LINE = 16 };
enum { PLAIN, SUM, MEAN };

// Where a kernel reads or writes one tensor, in elements. A sum has a stride of 0 along the axes that it reduces.
typedef struct { int tensor, bytes, role; int64_t offset, strides[MAX_RANK]; } Operand;
// Computes a tile of the last two axes.
typedef void Body(char *const *pointers, const Operand *operands, int rank, int64_t rows, int64_t columns);

typedef struct Kernel Kernel;
typedef struct { void *context; const Kernel *kernel; const int64_t *sizes; char **data; } Call;
struct Kernel {
    struct { uint32_t version; void *callbacks[26]; } op;  // an OrtCustomOp
    const char *name;
    int inputs, outputs;
    const int *types, *ranks;  // of the inputs, and then of the outputs
    Status (*run)(Call *, const int64_t *sizes);
};

typedef struct {
    Body *body;
    const int64_t *sizes;  // of all tensors
    int splits_columns, rank;
    const int64_t *extents;
    int count;
    const Operand *operands;
} Loops;

// How the work is divided depends on the sizes alone, and so do the results: not on the number of threads.
typedef struct { const Loops *loops; char **starts; int64_t tasks, rows, partials; } Work;

static void run_task(void *argument, size_t task) {
    const Work *work = argument;
    const Loops *loops = work->loops;
    int last = loops->rank - 1;
    int64_t row = 0, end = work->rows, column = 0, columns = loops->extents[last];
    if (loops->splits_columns) {
        int64_t share = (columns / work->tasks / CACHE_LINE + 1) * CACHE_LINE;
        column = share * task < columns ? share * task : columns;
        columns = columns - column < share ? columns - column : share;
    } else {
        row = work->rows * task / work->tasks;
        end = work->rows * (task + 1) / work->tasks;
    }
    char *pointers[loops->count];
    while (row < end) {
        int64_t index[MAX_RANK], rest = row;
        index[last] = column;
        for (int axis = last - 1; axis >= 0; axis--) {
            index[axis] = rest % loops->extents[axis];
            rest /= loops->extents[axis];
        }
        for (int k = 0; k < loops->count; k++) {
            const Operand *operand = &loops->operands[k];
            int64_t offset = operand->role == PLAIN ? operand->offset : task * work->partials;
            for (int axis = 0; axis <= last; axis++) offset += index[axis] * operand->strides[axis];
            pointers[k] = work->starts[k] + offset * operand->bytes;
        }
        int64_t rows = loops->extents[last - 1] - index[last - 1];
        rows = rows < end - row ? rows : end - row;
        loops->body(pointers, loops->operands, loops->rank, rows, columns);
        row += rows;
    }
}

static Status misfit(void) {
    return CreateStatus(INVALID_ARGUMENT, "A tensor does not have the shape that the model declares for it. "
                                          "Mend the declaration, or leave out compile=True.");
}

static Status launch(Call *call, Loops loops) {
    const Kernel *kernel = call->kernel;
    int64_t counts[kernel->inputs + kernel->outputs];
    for (int tensor = 0, first = 0; tensor < kernel->inputs + kernel->outputs; first += kernel->ranks[tensor++]) {
        counts[tensor] = 1;
        for (int k = first; k < first + kernel->ranks[tensor]; k++) {
            if (tensor < kernel->inputs && call->sizes[k] != loops.sizes[k]) return misfit();
            counts[tensor] *= loops.sizes[k];
        }
        if (tensor < kernel->inputs) continue;
        void *value;
        size_t position = tensor - kernel->inputs;
        TRY(KernelContext_GetOutput(call->context, position, loops.sizes + first, kernel->ranks[tensor], &value));
        TRY(GetTensorMutableData(value, &call->data[tensor]));
    }

    char *starts[loops.count];
    Work work = {&loops, starts, MAX_TASKS, 1, 0};
    for (int axis = 0; axis < loops.rank - 1; axis++) work.rows *= loops.extents[axis];
    for (int k = 0; k < loops.count; k++)
        if (loops.operands[k].role != PLAIN) work.partials += counts[loops.operands[k].tensor];
    work.partials = (work.partials + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    // Each task has partial sums of its own, in doubles. They must stay small beside its share of the work.
    int64_t total = work.rows * loops.extents[loops.rank - 1];
    int64_t least = ACCESSES_PER_TASK / loops.count;
    least = 16 * work.partials > least ? 16 * work.partials : least;
    while (work.tasks > 1 && work.tasks * least > total) work.tasks /= 2;
    double *partials = calloc(work.tasks * work.partials + 1, sizeof(double)), *next = partials;
    if (!partials) return CreateStatus(INVALID_ARGUMENT, "There is not enough memory.");
    for (int k = 0; k < loops.count; k++) {
        const Operand *operand = &loops.operands[k];
        starts[k] = operand->role == PLAIN ? call->data[operand->tensor] : (char *)next;
        if (operand->role != PLAIN) next += counts[operand->tensor];
    }

    Status status = NULL;
    if (work.tasks == 1) run_task(&work, 0);
    else status = KernelContext_ParallelFor(call->context, run_task, work.tasks, 0, &work);

    for (int k = 0; k < loops.count; k++) {
        const Operand *operand = &loops.operands[k];
        if (operand->role == PLAIN) continue;
        int64_t count = counts[operand->tensor];
        double *sums = (double *)starts[k], scale = operand->role == MEAN ? (double)count / total : 1;
        for (int64_t task = 1; task < work.tasks; task++)
            for (int64_t i = 0; i < count; i++) sums[i] += sums[task * work.partials + i];
        for (int64_t i = 0; i < count; i++) ((float *)call->data[operand->tensor])[i] = sums[i] * scale;
    }
    free(partials);
    return status;
}

static Status compute(const Kernel *kernel, void *context) {
    int64_t sizes[kernel->inputs * MAX_RANK + 1], *next = sizes;
    char *data[kernel->inputs + kernel->outputs];
    for (int k = 0; k < kernel->inputs; next += kernel->ranks[k++]) {
        void *value, *info;
        size_t rank;
        TRY(KernelContext_GetInput(context, k, &value));
        TRY(GetTensorMutableData(value, &data[k]));
        TRY(GetTensorTypeAndShape(value, &info));
        Status status = GetDimensionsCount(info, &rank);
        if (!status) status = rank == (size_t)kernel->ranks[k] ? GetDimensions(info, next, rank) : misfit();
        ReleaseTensorTypeAndShapeInfo(info);
        TRY(status);
    }
    return kernel->run(&(Call){context, kernel, sizes, data}, sizes);
}

static Status create(Kernel *kernel, void *table, void *info, void **state) { return *state = kernel, NULL; }
static void destroy(void *state) {}
static const char *name(const Kernel *kernel) { return kernel->name; }
static const char *on_cpu(const Kernel *kernel) { return NULL; }
static int input_type(const Kernel *kernel, size_t k) { return kernel->types[k]; }
static int output_type(const Kernel *kernel, size_t k) { return kernel->types[kernel->inputs + k]; }
static size_t input_count(const Kernel *kernel) { return kernel->inputs; }
static size_t output_count(const Kernel *kernel) { return kernel->outputs; }
static int usual(const Kernel *kernel, size_t k) { return 0; }  // required, and in the default memory
static int one(const Kernel *kernel) { return 1; }

#define OP {API_VERSION, {NULL, name, on_cpu, input_type, input_count, output_type, output_count, NULL, destroy, \
                          usual, usual, usual, one, one, one, one, create, compute, NULL, one, one}}

static Status add_kernels(void *options, void *const *base, const char *domain_name, const Kernel *kernels, int count) {
    api = ((void *const *(*)(uint32_t))base[0])(API_VERSION);
    void *domain;  // onnxruntime needs it for as long as any session of these options, so it is never released
    TRY(CreateCustomOpDomain(domain_name, &domain));
    for (int k = 0; k < count; k++) TRY(CustomOpDomain_Add(domain, &kernels[k]));
    return AddCustomOpDomain(options, domain);
}
