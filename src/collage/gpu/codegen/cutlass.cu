// CUTLASS's implicit GEMM with a fused bias, residual and activation. A product is a convolution
// with one tap. The including file gives Element, Operator, the tile and STAGES.

#include <cutlass/conv/kernel/default_conv2d_fprop_with_broadcast.h>
// This one needs the other's includes.
#include <cutlass/conv/device/implicit_gemm_convolution.h>

namespace {

constexpr int VECTOR = 16 / sizeof(Element);
enum Activation { NONE, RELU, GELU, SWISH };  // as in families/cutlass.py

struct Tail {
  using ElementOutput = Element;
  using ElementZ = Element;
  using ElementT = Element;
  using ElementVector = Element;
  using ElementAccumulator = float;
  using ElementCompute = float;
  using Floats = cutlass::Array<float, VECTOR>;
  using Elements = cutlass::Array<Element, VECTOR>;
  static constexpr int kCount = VECTOR, kElementsPerAccess = VECTOR;
  static constexpr bool kIsSingleSource = true, kIsHeavy = true, kStoreZ = true, kStoreT = false;

  struct Params {
    int activation = NONE;
    bool has_residual = false;
  } params;

  CUTLASS_HOST_DEVICE explicit Tail(const Params& params) : params(params) {}
  CUTLASS_HOST_DEVICE bool is_source_needed() const { return params.has_residual; }
  CUTLASS_HOST_DEVICE void set_k_partition(int, int) {}

  CUTLASS_DEVICE void operator()(Elements& result, Elements& unused, const Floats& sums,
                                 const Elements& residual, const Floats& bias) const {
    const Floats widened = cutlass::NumericArrayConverter<float, Element, VECTOR>()(residual);
    (*this)(result, unused, cutlass::plus<Floats>()(sums, widened), bias);
  }

  CUTLASS_DEVICE void operator()(Elements& result, Elements&, const Floats& sums,
                                 const Floats& bias) const {
    Floats x = cutlass::plus<Floats>()(sums, bias);
    const auto each = [&](auto function) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < VECTOR; ++i) x[i] = function(x[i]);
    };
    if (params.activation == RELU) each([](float v) { return v < 0 ? 0.0f : v; });
    if (params.activation == GELU) each([](float v) { return v * (0.5f + 0.5f * erff(v * 0.70710678f)); });
    if (params.activation == SWISH) each([](float v) { return v / (1 + expf(-v)); });
    result = cutlass::NumericArrayConverter<Element, float, VECTOR>()(x);
  }
};

using cutlass::gemm::GemmShape;
using Layout = cutlass::layout::TensorNHWC;
constexpr int STEP = 64 / sizeof(Element);
using Layer = cutlass::conv::device::ImplicitGemmConvolution<
    cutlass::conv::kernel::DefaultConv2dFpropWithBroadcast<
        Element, Layout, Element, Layout, Element, Layout, float, cutlass::arch::OpClassTensorOp,
        cutlass::arch::Sm80, GemmShape<TILE_ROWS, TILE_COLUMNS, STEP>,
        GemmShape<TILE_ROWS / 2, TILE_COLUMNS / 2, STEP>, GemmShape<16, 8, STEP / 2>, Tail,
        cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<4>, STAGES, Operator>::Kernel>;

}  // namespace

// Sizes: the input, the filters and the output, all channels-last; then pads, strides, dilations.
extern "C" __attribute__((visibility("default"))) int collage_layer(
    const int* sizes, int activation, void* const* operands, cudaStream_t stream) {
  const auto shape = [&](int i) { return cutlass::Tensor4DCoord(sizes[i], sizes[i + 1], sizes[i + 2], sizes[i + 3]); };
  const auto tensor = [&](int operand, int i) {
    return cutlass::TensorRef<Element, Layout>(static_cast<Element*>(operands[operand]), Layout::packed(shape(i)));
  };
  const cutlass::conv::Conv2dProblemSize problem(
      shape(0), shape(4), {sizes[12], sizes[12], sizes[13], sizes[13]}, {sizes[14], sizes[15]},
      {sizes[16], sizes[17]}, shape(8));
  const Layer::Arguments arguments(
      problem, tensor(0, 0), tensor(1, 4), tensor(operands[3] ? 3 : 4, 8), tensor(4, 8),
      {activation, operands[3] != nullptr}, cutlass::conv::SplitKMode::kSerial, operands[2]);
  const cutlass::Status status = Layer::can_implement(arguments);
  return int(status == cutlass::Status::kSuccess ? Layer()(arguments, nullptr, stream) : status);
}
