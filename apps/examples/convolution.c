/* A convolution from C, on the GPU if there is one:
 *
 *   cc convolution.c $(pkg-config --cflags --libs cortado) */
#include <cortado.h>
#include <stdio.h>
#include <stdlib.h>

static void check(cortado_status status) {
  if (status == CORTADO_OK) return;
  fprintf(stderr, "%s\n", cortado_last_error());
  exit(1);
}

int main(void) {
  const int device = cortado_gpu_count() > 0 ? 0 : CORTADO_CPU;
  const float x[9] = {1, 2, 3, 4, 5, 6, 7, 8, 9};
  const float w[4] = {1, 1, 1, 1};
  float y[4];

  cortado_problem* problem;
  cortado_plan* plan;
  check(
      cortado_problem_create("conv_fprop x=f32[1x1x3x3] w=f32[1x1x2x2] y=f32[1x1x2x2]", &problem));
  check(cortado_plan_create(problem, device, NULL, &plan));

  /* Any memory on the device will do, such as cudaMalloc's. */
  enum { X, W, Y, WORKSPACE, BUFFERS };
  size_t bytes[BUFFERS] = {sizeof x, sizeof w, sizeof y, 0};
  void* data[BUFFERS];
  cortado_buffer* buffers[BUFFERS];
  check(cortado_plan_workspace_bytes(plan, &bytes[WORKSPACE]));
  for (int i = 0; i < BUFFERS; ++i) {
    check(cortado_buffer_create(device, bytes[i], &data[i], &buffers[i]));
  }
  const cortado_binding bindings[] = {
      {"x", data[X], bytes[X]}, {"w", data[W], bytes[W]}, {"y", data[Y], bytes[Y]}};

  cortado_stream* stream;
  check(cortado_stream_create(device, &stream));
  check(cortado_stream_copy(stream, data[X], x, sizeof x));
  check(cortado_stream_copy(stream, data[W], w, sizeof w));
  check(cortado_plan_run(plan, bindings, 3, data[WORKSPACE], bytes[WORKSPACE], stream));
  check(cortado_stream_copy(stream, y, data[Y], sizeof y));
  check(cortado_stream_synchronize(stream));
  printf("y = %g %g %g %g\n", y[0], y[1], y[2], y[3]);

  cortado_stream_destroy(stream);
  for (int i = 0; i < BUFFERS; ++i) cortado_buffer_destroy(buffers[i]);
  cortado_plan_destroy(plan);
  cortado_problem_destroy(problem);
  return 0;
}
