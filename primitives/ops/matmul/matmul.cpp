// Matrix products: fields, checks and reference.
#include "ops/matmul/engines.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

void fields(Matmul& p, Fields& f) {
  f.input("a", p.a);
  f.input("b", p.b);
  f.output("c", p.c, p.beta);
  f.input("bias", p.bias);
  f.input("addend", p.addend);
  f.in_place("c", "addend");
  f.setting("math", p.math);
  f.setting("alpha", p.alpha);
  f.setting("beta", p.beta);
  f.setting("activation", p.activation);
}

void validate(const Matmul& p) {
  require_floating("a", p.a);
  require_floating("b", p.b);
  require_floating("c", p.c);
  require(p.a.type == p.b.type && (p.c.type == p.a.type || p.c.type == DataType::f32),
          "a, b and c are {}, {} and {}, but a and b must have one type, and c that or f32",
          to_string(p.a.type), to_string(p.b.type), to_string(p.c.type));
  const Dims& a = p.a.sizes;
  const Dims& b = p.b.sizes;
  const Dims& c = p.c.sizes;
  const auto check = [&](bool condition, const char* rule) {
    require(condition, "a, b and c are {}, {} and {}, but {}", to_string(a), to_string(b),
            to_string(c), rule);
  };
  check(c.size() >= 2 && a.size() == c.size() && b.size() == c.size(),
        "they must have one rank, of 2 or more");
  const size_t row = c.size() - 2;
  check(a.back() == b[row], "a must have as many columns as b has rows");
  check(c[row] == a[row] && c.back() == b.back(), "c must have a's rows and b's columns");
  for (size_t axis = 0; axis < row; ++axis) {
    check((a[axis] == c[axis] || a[axis] == 1) && (b[axis] == c[axis] || b[axis] == 1),
          "each batch axis of a and b must be c's or 1");
  }
  require(!may_overlap(p.c, p.a) && !may_overlap(p.c, p.b),
          "c overlaps a factor; give it a buffer of its own");
  require_optional("bias", p.bias, DataType::f32, {c.back()});
  require_optional("addend", p.addend, p.c.type, c);
}

double flops(const Matmul& p) { return matmul::Shape(p).flops(); }

double flop_rate(const Matmul& p, const Device& device) {
  return matrix_flop_rate(device, p.a.type, p.math);
}

// Which matrix of a factor goes into matrix `batch` of c.
int64_t source_matrix(int64_t batch, const Dims& c, const Dims& factor) {
  int64_t index = 0;
  int64_t stride = 1;
  for (size_t axis = c.size() - 2; axis-- > 0; batch /= c[axis]) {
    if (factor[axis] != 1) index += batch % c[axis] * stride;
    stride *= factor[axis];
  }
  return index;
}

void reference(const Matmul& p, Values& values) {
  const matmul::Shape s(p);
  const std::vector<double>& bias = values[p.bias];
  const std::vector<double>& addend = values[p.addend];
  std::vector<double>& c = values[p.c];
  for (int64_t batch = 0; batch < s.batch; ++batch) {
    const double* a = values[p.a].data() + source_matrix(batch, p.c.sizes, p.a.sizes) * s.m * s.k;
    const double* b = values[p.b].data() + source_matrix(batch, p.c.sizes, p.b.sizes) * s.k * s.n;
    for (int64_t i = 0; i < s.m; ++i) {
      for (int64_t j = 0; j < s.n; ++j) {
        const int64_t at = (batch * s.m + i) * s.n + j;
        double sum = 0;
        for (int64_t k = 0; k < s.k; ++k) sum += a[i * s.k + k] * b[k * s.n + j];
        sum = p.alpha * sum + (p.beta == 0 ? 0 : p.beta * c[at]);
        sum += (p.bias ? bias[j] : 0) + (p.addend ? addend[at] : 0);
        if (p.activation != Activation::none && sum < 0) sum = 0;
        if (p.activation == Activation::relu6 && sum > 6) sum = 6;
        c[at] = sum;
      }
    }
  }
}

}  // namespace

matmul::Matrices::Matrices(const Tensor& tensor, const Tensor& c, void* data) {
  if (!tensor) return;
  const int row = tensor.rank() - 2;
  row_step = tensor.strides[row];
  column_step = tensor.strides[row + 1];
  Tensor corners = tensor;
  corners.sizes[row] = corners.sizes[row + 1] = 1;
  for (int axis = 0; axis < row; ++axis) {
    if (tensor.sizes[axis] == 1) corners.strides[axis] = 0;
    corners.sizes[axis] = c.sizes[axis];
  }
  batches = Lines(corners, row);
  batches.data = data;
}

const Operation& Matmul::operation() {
  static const Operation op =
      define<Matmul>({.name = "matmul",
                      .fields = fields,
                      .validate = validate,
                      .flops = flops,
                      .flop_rate = flop_rate,
                      .reference = reference,
                      .engines = {
                          {"cpu", DeviceKind::cpu, matmul::cpu_matmul},
#if CORTADO_WITH_CUDA
                          {"cublas", DeviceKind::cuda, matmul::cublas_matmul},
                          {"convolution", DeviceKind::cuda, matmul::convolution_matmul},
                          {"small", DeviceKind::cuda, matmul::small_matmul},
                          {"general", DeviceKind::cuda, matmul::general_matmul},
#endif
                      }});
  return op;
}

}  // namespace cortado
