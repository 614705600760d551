// Matrix products through cuBLASLt.
//
// Its epilogues go unused: they take the bias in c's type rather than f32, and do not promise that
// ReLU keeps NaN. A small kernel of ours finishes the f32 sums instead, so that c is rounded once.
#include <cublasLt.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>

#include "cortado/pointwise.hpp"
#include "cortado/require.hpp"
#include "cuda/host.hpp"
#include "ops/matmul/engines.hpp"
#include "plan/choice.hpp"
#include "plan/operation.hpp"
#include "runtime/backend.hpp"
#include "runtime/gpu_fault.hpp"
#include "runtime/recently_used.hpp"

namespace cortado::matmul {
namespace {

void check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(fmt::format("cuBLASLt failed in {}: {}", what, cublasLtGetStatusString(status)),
              status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorKind::out_of_memory : ErrorKind::device);
}

// Never destroyed: at exit the CUDA runtime may already be gone.
cublasLtHandle_t handle_for(const Device& device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[device.index];
  if (handle == nullptr) check(cublasLtCreate(&handle), "cublasLtCreate");
  return handle;
}

cudaDataType_t cuda_type(DataType type) {
  return type == DataType::bf16 ? CUDA_R_16BF : type == DataType::f16 ? CUDA_R_16F : CUDA_R_32F;
}

// An operand as cuBLASLt stores it: column-major, with one stride between matrices.
struct Stored {
  DataType type;
  int64_t rows, columns, pitch, batch_stride;
  bool transposed;  // what is stored is the operand's transpose
  uint32_t alignment;

  auto operator<=>(const Stored&) const = default;
};

// `flip` takes the operand's transpose for the operand.
std::optional<Stored> stored_form(const Tensor& tensor, const Tensor& c, bool flip) {
  const Matrices matrices(tensor, c);
  if (matrices.batches.rank > 1) return std::nullopt;
  const int64_t batch_stride = matrices.batches.strides[0];
  const int64_t sizes[] = {tensor.sizes.end()[-2], tensor.sizes.back()};
  const int64_t steps[] = {matrices.row_step, matrices.column_step};
  for (const bool transposed : {false, true}) {
    const int inner = flip != transposed ? 1 : 0;
    const int64_t rows = sizes[inner];
    const int64_t columns = sizes[1 - inner];
    const int64_t pitch = columns == 1 ? rows : steps[1 - inner];
    if ((rows > 1 && steps[inner] != 1) || pitch < rows) continue;
    if (std::max(pitch, columns) > INT32_MAX) break;
    const uint64_t bits = tensor.alignment() | (batch_stride | pitch) * size_of(tensor.type);
    return Stored{tensor.type,
                  rows,
                  columns,
                  pitch,
                  batch_stride,
                  transposed,
                  static_cast<uint32_t>(bits & -bits)};
  }
  return std::nullopt;
}

// c = a b in cuBLASLt's terms. A row-major c is the column-major c' = b' a'.
struct Call {
  Stored left, right, result;
  bool swapped;
  int32_t batch;
  bool tf32;

  auto operator<=>(const Call&) const = default;
};

std::optional<Call> call_for(const Matmul& p, const Tensor& c) {
  const auto batch = static_cast<int32_t>(Shape(p).batch);
  const bool tf32 = p.a.type == DataType::f32 && p.math == Math::tf32;
  for (const bool swapped : {true, false}) {
    const auto result = stored_form(c, c, swapped);
    const auto left = stored_form(swapped ? p.b : p.a, c, swapped);
    const auto right = stored_form(swapped ? p.a : p.b, c, swapped);
    if (result && !result->transposed && left && right)
      return Call{*left, *right, *result, swapped, batch, tf32};
  }
  return std::nullopt;
}

// cuBLASLt's descriptors are plain data when they are initialised in place.
struct Descriptors {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t left, right, result;
  cublasLtMatmulHeuristicResult_t choice;
};

void describe(cublasLtMatrixLayout_t layout, const Stored& x, int32_t batch) {
  check(cublasLtMatrixLayoutInit(layout, cuda_type(x.type), x.rows, x.columns, x.pitch),
        "a layout");
  if (batch == 1) return;
  check(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch,
                                         sizeof(batch)),
        "a layout");
  check(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                         &x.batch_stride, sizeof(x.batch_stride)),
        "a layout");
}

// A kernel for a call, or the status with which cuBLASLt gave none.
struct Answer {
  std::shared_ptr<Descriptors> descriptors;
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
};

Answer ask_library(const Device& device, const Call& call, uint64_t workspace_bytes) {
  const DeviceScope scope(device);
  auto d = std::make_shared<Descriptors>();
  check(
      cublasLtMatmulDescInit(
          &d->operation, call.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
      "an operation");
  for (const auto& [attribute, x] : {std::pair{CUBLASLT_MATMUL_DESC_TRANSA, call.left},
                                     {CUBLASLT_MATMUL_DESC_TRANSB, call.right}}) {
    const int32_t value = x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    check(cublasLtMatmulDescSetAttribute(&d->operation, attribute, &value, sizeof(value)),
          "an operation");
  }
  describe(&d->left, call.left, call.batch);
  describe(&d->right, call.right, call.batch);
  describe(&d->result, call.result, call.batch);

  cublasLtMatmulPreferenceOpaque_t preference;
  check(cublasLtMatmulPreferenceInit(&preference), "a preference");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
          "a preference");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // Otherwise the parts of a split sum may be added in 16 bits.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, call.left.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, call.right.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, call.result.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, call.result.alignment);
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_for(device), &d->operation, &d->left, &d->right,
                                     &d->result, &d->result, &preference, 1, &d->choice, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "cublasLtMatmulAlgoGetHeuristic");
  return {status == CUBLAS_STATUS_SUCCESS && found > 0 ? d : nullptr, status};
}

// The same, remembered: planning asks about each call many times.
Answer prepare(const Device& device, const Call& call, uint64_t workspace_bytes) {
  static std::mutex mutex;
  static RecentlyUsed<std::tuple<int, Call, uint64_t>, Answer> answers(4096);
  const std::lock_guard lock(mutex);
  return answers.get({device.index, call, workspace_bytes},
                     [&] { return ask_library(device, call, workspace_bytes); });
}

// A 16-bit c is blended here too, since some of cuBLASLt's kernels round the product first.
bool needs_second_pass(const Matmul& p) {
  return has_epilogue(p) || (p.beta != 0 && p.c.type != DataType::f32);
}

// A formula is compiled when its plan is made, which pays only for a c of this many elements.
constexpr int64_t kWorthCompiling = 1 << 18;

// Makes c from the sums at the start of the workspace, or if they are not staged, from itself.
Kernel build_epilogue(Matmul p, const Device& device, bool staged) {
  if (!staged) p.alpha = p.beta = 1;
  if (p.c.count() < kWorthCompiling) {
    return [=](const Arguments& args) {
      finish_products(p, staged ? static_cast<float*>(args.workspace) : nullptr, args);
    };
  }
  const Tensor sums = staged ? Tensor::packed(DataType::f32, p.c.sizes) : Tensor{};
  Expression total = staged ? p.alpha * sums : Expression(0);
  if (p.beta != 0) total = total + p.beta * p.c;
  if (p.bias) total = total + p.bias.along(p.c.rank() - 1, p.c.rank());
  if (p.addend) total = total + p.addend;
  const Problem finish = assign(p.c, formula::activate(p.activation, total));
  return [sums, kernel = choose(finish, device, {}).build()](const Arguments& args) {
    Bindings bindings = args.bindings;
    bindings.bind(sums, args.workspace);
    kernel({bindings, nullptr, args.stream});
  };
}

// The workspace holds `sums_bytes` of f32 sums, if c cannot hold them, and then cuBLASLt's own.
Kernel build(const Matmul& p, const Device& device, const Call& call,
             const std::shared_ptr<Descriptors>& d, size_t sums_bytes, size_t library_bytes) {
  cublasLtHandle_t handle = handle_for(device);
  const Kernel epilogue =
      needs_second_pass(p) ? build_epilogue(p, device, sums_bytes > 0) : nullptr;
  const float alpha = sums_bytes == 0 ? p.alpha : 1;
  const float beta = sums_bytes == 0 ? p.beta : 0;
  return [=](const Arguments& args) {
    auto* sums = sums_bytes > 0 ? static_cast<float*>(args.workspace) : nullptr;
    void* result = sums != nullptr ? sums : args.data(p.c);
    void* scratch =
        library_bytes > 0 ? static_cast<std::byte*>(args.workspace) + sums_bytes : nullptr;
    check(cublasLtMatmul(handle, &d->operation, &alpha, args.data(call.swapped ? p.b : p.a),
                         &d->left, args.data(call.swapped ? p.a : p.b), &d->right, &beta, result,
                         &d->result, result, &d->result, &d->choice.algo, scratch, library_bytes,
                         cuda_stream(args.stream)),
          "cublasLtMatmul");
    if (epilogue) epilogue(args);
  };
}

}  // namespace

Offer cublas_matmul(const Matmul& p, const Device& device) {
  const Shape s(p);
  if (s.k == 0) return decline("the sum is empty");
  if (device.index >= 0 && driver_ignores_machine_code())
    return decline("cuBLASLt cannot start under CUDA_FORCE_PTX_JIT");
  if (s.batch > 65535) return decline("the batch is larger than 65535");
  if (p.a.type == DataType::bf16 && device.architecture < 80) return decline("bf16 needs Ampere");
  // Any addend may turn out to be bound to c's address.
  const bool staged = needs_second_pass(p) && (p.c.type != DataType::f32 || p.addend);
  const std::optional<Call> call =
      call_for(p, staged ? Tensor::packed(DataType::f32, p.c.sizes) : p.c);
  if (!call)
    return decline("an operand is neither row-major nor column-major with one batch stride");

  const size_t all_sums = round_up(p.c.count() * sizeof(float), size_t{256});
  const size_t sums_bytes = staged ? all_sums : 0;
  const double seconds =
      streaming_seconds(p, device) + kLaunchSeconds +
      s.flops() / (0.7 * matrix_flop_rate(device, p.a.type, p.math)) +
      (needs_second_pass(p) ? kLaunchSeconds + 2.0 * all_sums / device.bytes_per_second : 0);
  Offer offered;
  const auto add = [&](const char* config, size_t library_bytes, double estimate) {
    const bool present = device.index >= 0;  // a described card is taken to have a kernel
    const Answer answer = present ? prepare(device, *call, library_bytes) : Answer{};
    const std::shared_ptr<Descriptors> d = answer.descriptors;
    if (present && d == nullptr) {
      offered.failed = true;
      offered.declined = fmt::format(
          "the heuristic of cuBLASLt {} found no kernel ({}); try packed operands "
          "aligned to 16 bytes, or another release of cuBLASLt",
          cublasLtGetVersion(), cublasLtGetStatusName(answer.status));
      return;
    }
    offered.candidates.push_back(
        {.config = config,
         .seconds = estimate,
         .workspace_bytes = sums_bytes + library_bytes,
         .build = [=] { return build(p, device, *call, d, sums_bytes, library_bytes); }});
  };
  add("whole", 0, seconds);
  // A long sum with too few tiles to fill the GPU gains from being split, which takes workspace.
  const int64_t tiles = s.batch * ceil_div(s.m, 128) * ceil_div(s.n, 128);
  if (s.k >= 512 && tiles < device.processors) {
    add("split", std::clamp<size_t>(16 * all_sums, 1 << 20, 32 << 20), 0.9 * seconds);
  }
  return offered;
}

}  // namespace cortado::matmul
