// LSTM, GRU and RNN. With one layer and one direction, the blobs of LSTM and RNN are Caffe's.
#include "cortado/matmul.hpp"
#include "cortado/rnn.hpp"
#include "framework/layer.hpp"
#include "framework/layers/gradients.hpp"

namespace cortado::framework {
namespace {

using CellSettings = proto::RecurrentParameter;

// The sizes of a matrix with the tensor's last axis, and all its others as rows.
Dims as_matrix(const Tensor& x) { return {x.count() / x.sizes.back(), x.sizes.back()}; }

// A view of a parameter or its gradient in the sizes that the primitive has for it.
Tensor shaped_like(const Tensor& model, const Tensor& x) { return x ? *x.reshape(model.sizes) : x; }

// A blob in the given type, with its axes from `axis` on flattened in logical order.
Tensor flattened(LayerCalls& calls, const Tensor& x, int axis, DataType type) {
  Dims sizes(x.sizes.begin(), x.sizes.begin() + axis);
  sizes.push_back(count_of(x, axis, x.rank()));
  if (x.type == type && x.is_packed()) return *x.reshape(sizes);
  return *calls.compute(Tensor::packed(type, x.sizes), x).reshape(sizes);
}

Tensor in_f32(LayerCalls& calls, const Tensor& x) {
  return x.type == DataType::f32 ? x : calls.compute(x, x, DataType::f32);
}

// A product y = x w' beside the cells, of matrices.
struct Projection {
  Tensor x, w;
  Parameter weights, bias;

  Projection() = default;
  Projection(Forward& f, Tensor input, int64_t outputs, bool biased) : x(std::move(input)) {
    const CellSettings& settings = f.config().recurrent_param();
    weights = f.parameter({outputs, x.sizes[1]}, settings.weight_filler());
    if (biased) bias = f.parameter({outputs}, settings.bias_filler());
    w = f.operand(weights);
  }

  Tensor forward(Forward& f, DataType type) const {
    Tensor y = Tensor::packed(type, {x.sizes[0], w.sizes[0]});
    f.add(Matmul{.a = x, .b = w.transpose(0, 1), .c = y, .math = f.math(), .bias = bias.value});
    return y;
  }
  // Returns the gradient of x. The graph drops that product if nothing reads it.
  Tensor backward(Backward& b, const Tensor& dy) const {
    if (bias.value) b.sum_into(bias, dy, 1, 2);
    if (const auto to = b.target(weights)) {
      b.add(Matmul{
          .a = dy.transpose(0, 1), .b = x, .c = to->gradient, .math = b.math(), .beta = to->beta});
    }
    Tensor dx = Tensor::packed(x.type, x.sizes);
    b.add(Matmul{.a = dy, .b = w, .c = dx, .math = b.math()});
    return dx;
  }
};

// The bottoms are x, then perhaps cont or lengths, then perhaps x_static, then any exposed states.
class Recurrent {
 public:
  Recurrent(Forward& f, Cell cell, bool projects) {
    const CellSettings& settings = f.config().recurrent_param();
    const Tensor x = f.bottom(0);
    require(x.rank() >= 2, "its bottom is {}; it needs an axis of steps and one of sequences",
            to_string(x.sizes));
    require(settings.num_output() > 0 && settings.num_layers() > 0,
            "give recurrent_param a num_output and a num_layers above 0");
    pass_ = make_rnn_forward(cell, flattened(f, x, 2, f.type()), settings.num_output(),
                             settings.num_layers(), settings.bidirectional() ? 2 : 1);
    pass_.rnn.math = f.math();
    for (int i = 0; i < f.bottoms(); ++i) bottom_sizes_.push_back(f.bottom(i).sizes);
    exposed_ = !settings.expose_hidden() ? 0 : pass_.cn ? 2 : 1;
    first_state_ = f.bottoms() - exposed_;
    require(first_state_ >= 1 && first_state_ <= 3 && f.tops() == 1 + exposed_,
            "it has {} bottoms and {} tops, but takes {} to {} and {}; expose_hidden adds one of "
            "each for each state",
            f.bottoms(), f.tops(), 1 + exposed_, 3 + exposed_, 1 + exposed_);

    if (first_state_ >= 2) read_markers(f);
    declare_parameters(f);
    connect_states(f);
    f.add(pass_);
    top_ = pass_.y;
    if (projects) {
      output_ = Projection(f, *top_.reshape(as_matrix(top_)), settings.num_output(), true);
      const Tensor sums = output_.forward(f, f.type());
      top_ = *f.compute(sums, formula::tanh(sums)).reshape({x.sizes[0], x.sizes[1], sums.sizes[1]});
    }
    f.set_top(0, top_);
  }

  void operator()(Backward& b) const {
    const Rnn& rnn = pass_.rnn;
    RnnBackward back = make_rnn_backward(pass_);
    back.dy = b.top(0);
    if (output_.x) {
      const Tensor dsums = b.compute(top_, back.dy * (1 - top_ * top_));
      back.dy = shaped_like(pass_.y, output_.backward(b, b.reshape(dsums, as_matrix(dsums))));
    }
    if (exposed_ >= 1) back.dhn = b.reshape(b.top(1), pass_.hn.sizes);
    if (exposed_ == 2) back.dcn = b.reshape(b.top(2), pass_.cn.sizes);
    if (!b.wants(0)) back.dx = {};
    const Gradients gradients(b, {w_, bias_, u_, u_bias_, w_inner_});
    back.dw = shaped_like(rnn.w, gradients.tensors[0]);
    back.dbias = shaped_like(pass_.bias, gradients.tensors[1]);
    back.du = shaped_like(rnn.u, gradients.tensors[2]);
    back.du_bias = shaped_like(pass_.bias, gradients.tensors[3]);
    back.dw_inner = shaped_like(rnn.w_inner, gradients.tensors[4]);
    back.beta = gradients.beta;
    b.add(back);
    gradients.finish(b);

    const auto hand_down = [&](int i, const Tensor& gradient) {
      if (b.wants(i)) b.set_bottom(i, b.reshape(gradient, bottom_sizes_[i]));
    };
    hand_down(0, back.dx);
    if (static_.x) hand_down(2, static_.backward(b, addend_gradient(b, back)));
    for (int i = 0; i < exposed_; ++i) hand_down(first_state_ + i, i == 0 ? back.dh0 : back.dc0);
  }

 private:
  void read_markers(Forward& f) {
    const Tensor markers = f.bottom(1);
    const int64_t steps = pass_.y.sizes[0], batch = pass_.y.sizes[1];
    if (markers.sizes == Dims{steps, batch}) {
      pass_.rnn.cont = in_f32(f, markers);
      return;
    }
    require(markers.sizes == Dims{batch},
            "\"{}\" is {}, but must be {}x{} for cont markers, or {} for lengths",
            f.config().bottom(1), to_string(markers.sizes), steps, batch, batch);
    pass_.rnn.lengths = f.indices(1, {batch}, steps + 1);
  }

  // Layers and directions follow one another along a blob's first axis.
  void declare_parameters(Forward& f) {
    const CellSettings& settings = f.config().recurrent_param();
    const auto weights = [&](Tensor& operand) {
      const Parameter parameter = f.parameter(as_matrix(operand), settings.weight_filler());
      operand = shaped_like(operand, f.operand(parameter));
      return parameter;
    };
    const Tensor biases = pass_.bias;
    const auto bias = [&](Tensor& operand) {
      const Parameter parameter = f.parameter({biases.count()}, settings.bias_filler());
      operand = shaped_like(biases, parameter.value);
      return parameter;
    };
    w_ = weights(pass_.rnn.w);
    bias_ = bias(pass_.bias);
    if (first_state_ == 3) {
      const Tensor x = f.bottom(2);
      const Dims sizes = {pass_.y.sizes[1], biases.sizes[1], biases.sizes[2]};
      require(x.rank() >= 1 && x.sizes[0] == sizes[0],
              "the static input \"{}\" is {}, but there are {} sequences", f.config().bottom(2),
              to_string(x.sizes), sizes[0]);
      static_ = Projection(f, flattened(f, x, 1, f.type()), sizes[1] * sizes[2], false);
      pass_.addend = *static_.forward(f, DataType::f32).reshape(sizes);
    }
    u_ = weights(pass_.rnn.u);
    if (pass_.rnn.cell == Cell::gru) u_bias_ = bias(pass_.u_bias);
    if (pass_.rnn.w_inner) w_inner_ = weights(pass_.rnn.w_inner);
  }

  // States come from bottoms, or with cont markers from the batch before, or else start at 0.
  void connect_states(Forward& f) {
    const Dims& sizes = pass_.hn.sizes;
    const Dims blob_sizes = {sizes[0] * sizes[1], sizes[2], sizes[3]};
    for (int i = 0; i < (pass_.cn ? 2 : 1); ++i) {
      Tensor& first = i == 0 ? pass_.h0 : pass_.c0;
      const Tensor& last = i == 0 ? pass_.hn : pass_.cn;
      if (exposed_ > 0) {
        const Tensor given = f.bottom(first_state_ + i);
        require(given.sizes == blob_sizes, "the state \"{}\" is {}, but must be {}",
                f.config().bottom(first_state_ + i), to_string(given.sizes), to_string(blob_sizes));
        first = f.reshape(in_f32(f, given), sizes);
        f.set_top(1 + i, f.reshape(last, blob_sizes));
      } else if (pass_.rnn.cont) {
        // A second direction would start from the far end of the batch before, so it starts at 0.
        first = f.state(i, sizes);
        f.update(first.slice(1, 0, 1), last.slice(1, 0, 1));
      }
    }
  }

  // The gradient of the first layer's gates, summed over the steps.
  Tensor addend_gradient(Backward& b, const RnnBackward& back) const {
    const Dims& sizes = pass_.addend.sizes;
    const Tensor sums = Tensor::packed(DataType::f32, {sizes[0], sizes[1] * sizes[2]});
    b.add(Reduce{.y = sums.reshape(sizes)->along(2, 5),
                 .formula = back.dgates.slice(0, 0, 1).slice(4, 0, sizes[2])});
    return flattened(b, sums, 1, b.type());
  }

  RnnForward pass_;
  Tensor top_;
  Parameter w_, bias_, u_, u_bias_, w_inner_;
  Projection static_, output_;
  std::vector<Dims> bottom_sizes_;
  int exposed_ = 0, first_state_ = 0;
};

void gated(Forward& f, Cell cell) {
  const CellSettings& settings = f.config().recurrent_param();
  require(!settings.has_nonlinearity() && !settings.has_project_output(),
          "only RNN takes nonlinearity and project_output; remove them");
  f.on_backward(Recurrent(f, cell, false));
}

void plain(Forward& f) {
  const CellSettings& settings = f.config().recurrent_param();
  const Cell cell = settings.nonlinearity() == CellSettings::RELU ? Cell::relu : Cell::tanh;
  f.on_backward(Recurrent(f, cell, settings.project_output()));
}

constexpr LayerTraits kTraits = {.bottoms = {1, 5}, .tops = {1, 3}};
const LayerType kLSTM("LSTM", [](Forward& f) { gated(f, Cell::caffe_lstm); }, kTraits);
const LayerType kGRU("GRU", [](Forward& f) { gated(f, Cell::gru); }, kTraits);
const LayerType kRNN("RNN", plain, kTraits);

}  // namespace
}  // namespace cortado::framework
