/* Cortado's C API: every primitive, and graphs of them. C99; link with -lcortado_c.
 *
 * A function that can fail returns a status, leaves a message for cortado_last_error(), and sets
 * the handle that it was to create to null. Handles copy what they are given, so they can be
 * destroyed in any order, once the work queued with them is done. Destroying null does nothing.
 *
 * Any number of threads may use a handle through a const pointer at once; otherwise a handle is for
 * one thread at a time. docs/reference/c-api.md lists the operations and their fields. */
#ifndef CORTADO_H
#define CORTADO_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Status and version */

typedef enum cortado_status {
  CORTADO_OK = 0,
  CORTADO_INVALID = 1,     /* the request makes no sense; nothing was launched */
  CORTADO_UNSUPPORTED = 2, /* the options leave no engine that can run it */
  CORTADO_OUT_OF_MEMORY = 3,
  CORTADO_DEVICE_ERROR = 4, /* no such GPU, or it, the driver or the run-time compiler failed */
  CORTADO_INTERNAL_ERROR = 5
} cortado_status;

/* Why this thread's latest failed call failed, or "" if none has. The next failure replaces it. */
const char* cortado_last_error(void);

/* Returns the library's version, such as "0.1.0". Also gives, where the pointer is not null, the
 * CUDA version that it was built for and the one that the driver supports, as 1000 * major +
 * 10 * minor. Both are 0 in a build without CUDA, and the second is 0 with no driver. */
const char* cortado_version(int* cuda_built_for, int* cuda_found);

/* Devices, streams and memory */

/* A `device` is this, or a GPU's index. The CPU's streams run each call before returning. */
#define CORTADO_CPU (-1)
int cortado_gpu_count(void);

typedef struct cortado_stream cortado_stream;
cortado_status cortado_stream_create(int device, cortado_stream** stream);
/* Queues on the caller's cudaStream_t; null is CUDA's default stream. Keep the handle for as long
 * as the stream: making one allocates a little device memory. */
cortado_status cortado_stream_borrow(int device, void* cuda_stream, cortado_stream** stream);
/* Queues a copy between any two of host and device memory. */
cortado_status cortado_stream_copy(cortado_stream* stream, void* to, const void* from,
                                   size_t bytes);
cortado_status cortado_stream_synchronize(cortado_stream* stream);
void cortado_stream_destroy(cortado_stream* stream);

/* For callers with no allocator of their own: uninitialised memory at `*data`, aligned to 256
 * bytes, which lasts as long as the handle. */
typedef struct cortado_buffer cortado_buffer;
cortado_status cortado_buffer_create(int device, size_t bytes, void** data,
                                     cortado_buffer** buffer);
void cortado_buffer_destroy(cortado_buffer* buffer);

/* The memory behind a named tensor. */
typedef struct cortado_binding {
  const char* name;
  const void* data; /* the first element; an output is written through it */
  size_t bytes;     /* how many the caller owns from there on */
} cortado_binding;

/* Tensors: a type, sizes and strides, but no address */

enum { CORTADO_F32 = 1, CORTADO_F16 = 2, CORTADO_BF16 = 3, CORTADO_U8 = 4, CORTADO_I32 = 5 };

/* Each tensor but a view stands for a new buffer. Giving one tensor to two problems is how a graph
 * sees that one reads what the other wrote. */
typedef struct cortado_tensor cortado_tensor;
/* Sizes are in NCHW order whatever the layout. Strides count elements; null means row-major. The
 * address is promised to be a multiple of `alignment` bytes; 16 allows every engine. */
cortado_status cortado_tensor_create(int type, int rank, const int64_t* sizes,
                                     const int64_t* strides, int alignment,
                                     cortado_tensor** tensor);
/* From text such as "bf16[8x64x56x56]:nhwc". */
cortado_status cortado_tensor_parse(const char* text, cortado_tensor** tensor);
/* Part of `base`'s memory, starting `offset` elements after its first. */
cortado_status cortado_tensor_view(const cortado_tensor* base, int rank, const int64_t* sizes,
                                   const int64_t* strides, int64_t offset, cortado_tensor** view);
void cortado_tensor_destroy(cortado_tensor* tensor);

/* Problems: an operation, with its tensors and settings by name */

/* Fields are checked together, when the problem is planned or added to a graph. Setting a field
 * again replaces it. */
typedef struct cortado_problem cortado_problem;
/* `line` is an operation's name and any of its fields: "conv_fprop", or
 * "conv_fprop x=f32[1x3x8x8] w=f32[4x3x3x3] y=f32[1x4x8x8] pad=1,1". */
cortado_status cortado_problem_create(const char* line, cortado_problem** problem);
cortado_status cortado_problem_set_tensor(cortado_problem* problem, const char* name,
                                          const cortado_tensor* tensor);
/* `value` is written as in a line: "2,2", "0.5", "relu", "max(add(in0,in1),0)". */
cortado_status cortado_problem_set(cortado_problem* problem, const char* name, const char* value);
void cortado_problem_destroy(cortado_problem* problem);

/* Plans: a problem with its engine chosen */

typedef struct cortado_plan cortado_plan;
/* `options` is null, or any of "workspace_limit=BYTES deterministic=1 tune=1 engine=NAME". */
cortado_status cortado_plan_create(const cortado_problem* problem, int device, const char* options,
                                   cortado_plan** plan);
cortado_status cortado_plan_workspace_bytes(const cortado_plan* plan, size_t* bytes);
/* The problem's line, then " # " and the engine. The text lasts as long as the plan. */
cortado_status cortado_plan_describe(const cortado_plan* plan, const char** text);
/* Queues the work, with a binding for each of the problem's tensors. On a GPU it waits for no
 * other work, so it can be captured, and allocates only 16 KiB for each captured graph or each
 * thread's cudaStreamPerThread. `workspace` is aligned to 256 bytes, and each run in flight needs
 * its own. */
cortado_status cortado_plan_run(const cortado_plan* plan, const cortado_binding* bindings,
                                size_t count, void* workspace, size_t workspace_bytes,
                                cortado_stream* stream);
void cortado_plan_destroy(cortado_plan* plan);

/* Graphs: problems in the order that they should seem to run */

typedef struct cortado_graph cortado_graph;
cortado_status cortado_graph_create(cortado_graph** graph);
/* The tensor is the caller's memory, bound under this name. The others live in the arena, or
 * nowhere once fused. Work that reaches no external tensor is dropped. */
cortado_status cortado_graph_external(cortado_graph* graph, const char* name,
                                      const cortado_tensor* tensor);
cortado_status cortado_graph_add(cortado_graph* graph, const cortado_problem* problem);
/* Starts a new part, which can be launched on its own: a backward pass, say. */
cortado_status cortado_graph_cut(cortado_graph* graph);
void cortado_graph_destroy(cortado_graph* graph);

typedef struct cortado_executable cortado_executable;
/* `options` takes a plan's, and "fuse=0 reuse_memory=0 overlap=0 recompute=0 arena_limit=BYTES". */
cortado_status cortado_executable_create(const cortado_graph* graph, int device,
                                         const char* options, cortado_executable** executable);
cortado_status cortado_executable_arena_bytes(const cortado_executable* executable, size_t* bytes);
/* A line for each launch, as cortado_plan_describe() gives it. */
cortado_status cortado_executable_describe(const cortado_executable* executable, const char** text);
/* Gives every external tensor, and the arena (aligned to 256 bytes), its address for later runs. */
cortado_status cortado_executable_bind(cortado_executable* executable,
                                       const cortado_binding* bindings, size_t count, void* arena,
                                       size_t arena_bytes);
/* Queues one part, counted from 0, or all of them. */
#define CORTADO_ALL_PARTS (-1)
cortado_status cortado_executable_run(cortado_executable* executable, int part,
                                      cortado_stream* stream);
void cortado_executable_destroy(cortado_executable* executable);

#ifdef __cplusplus
}
#endif

#endif
