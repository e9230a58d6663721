// Runs a convolution or product with its post-ops through oneDNN, on the host's threads.
//
// A node's first operand describes its layer, so this one routine serves all. oneDNN generates code
// for each shape. A node keeps the latest few, and its weights in each layout that was asked for.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <stdexcept>

#include <oneapi/dnnl/dnnl.hpp>
#include <oneapi/dnnl/dnnl_threadpool.hpp>

extern "C" {
#include "custom_op.h"
}

namespace {

using dnnl::algorithm;
using dnnl::memory;
using Tag = memory::format_tag;

enum Operand { LAYER, INPUT, WEIGHTS, BIAS, RESIDUAL };
enum Padding { EXPLICIT, SAME_UPPER, SAME_LOWER };

constexpr size_t KEPT_SHAPES = 16;
constexpr size_t ALIGNMENT = 64;
constexpr algorithm ALGORITHMS[] = {  // in the order of `Op` in post_ops.py
    algorithm::binary_add,        algorithm::eltwise_relu,  algorithm::eltwise_clip,
    algorithm::eltwise_logistic,  algorithm::eltwise_tanh,  algorithm::eltwise_hardsigmoid,
    algorithm::eltwise_hardswish, algorithm::eltwise_swish, algorithm::eltwise_gelu_erf,
    algorithm::eltwise_gelu_tanh,
};

// As layers.py packs it. A convolution's weights are [group][filter][channel][taps...], and a
// product's [column][depth].
struct Layer {
  int32_t threads, rank, is_convolution, input_block, output_block, padding, count;
  struct { int32_t stride, dilation, before, after; } windows[3];
  struct { int32_t op; float alpha, beta; } post_ops[3];

  bool has_residual() const {
    return std::any_of(post_ops, post_ops + count, [](auto &post_op) { return post_op.op == 0; });
  }
  int output_position() const { return RESIDUAL + has_residual(); }
};

struct Axis { int64_t before, after, size; };  // the padding, and the output's size

Axis axis_of(const Layer &layer, const Shape *shapes, int axis) {
  auto window = layer.windows[axis];
  int64_t size = shapes[INPUT].sizes[2 + axis], before = window.before, after = window.after;
  int64_t extent = (shapes[WEIGHTS].sizes[3 + axis] - 1) * window.dilation + 1;
  if (layer.padding != EXPLICIT) {
    int64_t total = std::max<int64_t>(0, extent - 1 - (size - 1) % window.stride);
    before = (total + (layer.padding == SAME_LOWER)) / 2;
    after = total - before;
  }
  int64_t room = size + before + after - extent;
  return {before, after, size > 0 && room >= 0 ? room / window.stride + 1 : 0};
}

memory::dims dims_of(const Shape &shape) { return {shape.sizes, shape.sizes + shape.rank}; }

int output_shape(void *const *tensors, const Shape *shapes, Shape *output) {
  const Layer &layer = *static_cast<Layer *>(tensors[LAYER]);
  const int64_t *input = shapes[INPUT].sizes, *weights = shapes[WEIGHTS].sizes;
  if (shapes[INPUT].rank != layer.rank) return 0;
  *output = shapes[INPUT];
  if (layer.is_convolution) {
    if (input[1] != weights[0] * weights[2]) return 0;
    output->sizes[1] = weights[0] * weights[1];
    for (int axis = 0; axis < layer.rank - 2; axis++)
      if (!(output->sizes[2 + axis] = axis_of(layer, shapes, axis).size)) return 0;
  } else {
    if (input[layer.rank - 1] != weights[1]) return 0;
    output->sizes[layer.rank - 1] = weights[0];
  }
  const Shape &residual = shapes[RESIDUAL];
  return !layer.has_residual() || (residual.rank == layer.rank &&
      std::equal(residual.sizes, residual.sizes + layer.rank, output->sizes));
}

class Pool : public dnnl::threadpool_interop::threadpool_iface {
 public:
  Pool(const Threads &threads, int count) : threads_(threads), count_(count) {}
  int get_num_threads() const override { return count_; }
  bool get_in_parallel() const override { return in_task_; }
  uint64_t get_flags() const override { return 0; }
  void wait() {}  // Only later versions declare it.

  void parallel_for(int tasks, const std::function<void(int, int)> &body) override {
    struct Loop { const std::function<void(int, int)> &body; int tasks; } loop{body, tasks};
    auto task = [](void *data, size_t number) noexcept {
      auto loop = static_cast<Loop *>(data);
      in_task_ = true;
      loop->body(number, loop->tasks);
      in_task_ = false;
    };
    threads_.run(threads_.context, task, tasks, &loop);
  }

 private:
  static inline thread_local bool in_task_;
  const Threads &threads_;
  int count_;
};

const dnnl::engine &engine() {
  // Never freed: sessions may outlive this library's static objects.
  static auto *cpu = [] {
    // A oneDNN that the program itself links to would take the place of the bundle's.
    auto found = dnnl_version();
    if (found->cpu_runtime != DNNL_RUNTIME_THREADPOOL || found->major != DNNL_VERSION_MAJOR ||
        found->minor != DNNL_VERSION_MINOR)
      throw std::runtime_error("this program links to another build of it");
    return new dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return *cpu;
}

memory::desc floats(const memory::dims &dims, Tag tag) {
  return {dims, memory::data_type::f32, tag};
}

memory::desc laid_out(const memory::dims &dims, int block = 0) {
  static const Tag plain[] = {Tag::a, Tag::ab, Tag::abc, Tag::abcd, Tag::abcde, Tag::abcdef};
  return floats(dims, !block ? plain[dims.size() - 1] : block == 8 ? Tag::nChw8c : Tag::nChw16c);
}

memory::desc any_layout(const memory::desc &like) { return floats(like.get_dims(), Tag::any); }

// The tensors as the host holds them.
struct Problem {
  const Layer &layer;
  const Shape *shapes;
  memory::desc input, weights, bias, output;

  Problem(const Layer &layer, const Shape *shapes) : layer(layer), shapes(shapes) {
    auto from = dims_of(shapes[INPUT]), to = dims_of(shapes[layer.output_position()]);
    auto filters = dims_of(shapes[WEIGHTS]);
    if (layer.is_convolution) {
      if (filters[0] == 1) filters.erase(filters.begin());
      input = laid_out(from, layer.input_block);
      weights = laid_out(filters);
      bias = laid_out({to[1]});
      output = laid_out(to, layer.output_block);
      return;
    }
    int64_t rows = 1;
    for (int axis = 0; axis < layer.rank - 1; axis++) rows *= from[axis];
    input = laid_out({rows, filters[1]});
    weights = floats({filters[1], filters[0]}, Tag::ba);
    bias = laid_out({1, filters[0]});
    output = laid_out({rows, filters[0]});
  }

  // Empty where oneDNN has no implementation.
  dnnl::primitive_desc described(const memory::desc &from, const memory::desc &to) const {
    dnnl::post_ops post_ops;
    for (int i = 0; i < layer.count; i++) {
      auto [op, alpha, beta] = layer.post_ops[i];
      op ? post_ops.append_eltwise(ALGORITHMS[op], alpha, beta)
         : post_ops.append_binary(ALGORITHMS[op], to);
    }
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(post_ops);
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);  // whatever the environment says
    auto packed = any_layout(weights);
    if (!layer.is_convolution)
      return dnnl::matmul::primitive_desc(engine(), from, packed, bias, to, attributes, true);
    memory::dims strides, gaps, before, after;
    for (int axis = 0; axis < layer.rank - 2; axis++) {
      strides.push_back(layer.windows[axis].stride);
      gaps.push_back(layer.windows[axis].dilation - 1);
      before.push_back(axis_of(layer, shapes, axis).before);
      after.push_back(axis_of(layer, shapes, axis).after);
    }
    return dnnl::convolution_forward::primitive_desc(
        engine(), dnnl::prop_kind::forward_inference, algorithm::convolution_direct, from, packed,
        bias, to, strides, gaps, before, after, attributes, true);
  }

  dnnl::primitive_desc best() const {
    // The threadpool build has no fast convolution in the plain layout.
    bool is_plain_convolution = layer.is_convolution && !layer.output_block;
    auto found = is_plain_convolution ? dnnl::primitive_desc() : described(input, output);
    // The reference implementation takes any layout, and is far slower than reordering.
    if (!found || !std::strncmp(found.impl_info_str(), "ref", 3))
      found = described(any_layout(input), any_layout(output));
    if (!found) throw std::runtime_error("it has no implementation of this layer");
    return found;
  }
};

// One of the host's tensors. If oneDNN wants another layout, it is reordered through the scratch.
struct Argument {
  int name, position;
  memory::desc given, wanted;
  dnnl::reorder reorder;
  size_t offset;
};

// All that one input shape needs.
struct Plan {
  memory::dims shape;
  dnnl::primitive primitive;
  std::vector<Argument> arguments;
  memory weights;
  memory::desc scratchpad;
  size_t scratch_bytes = 0;

  size_t reserve(const memory::desc &tensor) {
    size_t offset = scratch_bytes;
    scratch_bytes += (tensor.get_size() / ALIGNMENT + 1) * ALIGNMENT;
    return offset;
  }
};

class Node {
 public:
  std::shared_ptr<const Plan> plan(void *const *tensors, const Shape *shapes,
                                   dnnl::stream &stream) {
    std::lock_guard<std::mutex> guard(lock_);
    auto shape = dims_of(shapes[INPUT]);
    auto found = std::find_if(plans_.begin(), plans_.end(),
                              [&](auto &plan) { return plan->shape == shape; });
    if (found != plans_.end())
      plans_.splice(plans_.begin(), plans_, found);
    else
      plans_.push_front(new_plan(tensors, shapes, stream));
    if (plans_.size() > KEPT_SHAPES) plans_.pop_back();
    return plans_.front();
  }

 private:
  std::shared_ptr<Plan> new_plan(void *const *tensors, const Shape *shapes, dnnl::stream &stream) {
    const Layer &layer = *static_cast<Layer *>(tensors[LAYER]);
    dnnl_threadpool_interop_set_max_concurrency(layer.threads);  // for this thread's primitives
    Problem problem(layer, shapes);
    auto described = problem.best();
    auto plan = std::make_shared<Plan>();
    plan->shape = dims_of(shapes[INPUT]);
    plan->primitive = dnnl::primitive(described);
    plan->reserve(plan->scratchpad = described.scratchpad_desc());
    memory weights(problem.weights, engine(), tensors[WEIGHTS]);
    plan->weights = packed(weights, described.weights_desc(0), stream);

    auto add = [&](int name, int position, const memory::desc &given) {
      Argument argument{name, position, given, described.query_md(dnnl::query::exec_arg_md, name)};
      if (argument.wanted != given) {
        auto from = given, to = argument.wanted;
        if (name == DNNL_ARG_DST) std::swap(from, to);
        argument.reorder = dnnl::reorder::primitive_desc(engine(), from, engine(), to);
        argument.offset = plan->reserve(argument.wanted);
      }
      plan->arguments.push_back(argument);
    };
    add(DNNL_ARG_SRC, INPUT, problem.input);
    add(DNNL_ARG_BIAS, BIAS, problem.bias);
    for (int i = 0; i < layer.count; i++)
      if (!layer.post_ops[i].op)
        add(DNNL_ARG_ATTR_MULTIPLE_POST_OP(i) | DNNL_ARG_SRC_1, RESIDUAL, problem.output);
    add(DNNL_ARG_DST, layer.output_position(), problem.output);
    return plan;
  }

  memory packed(memory &weights, const memory::desc &layout, dnnl::stream &stream) {
    for (auto &known : weights_)
      if (known.get_desc() == layout) return known;
    memory reordered(layout, engine());
    dnnl::reorder(weights, reordered).execute(stream, weights, reordered);
    return weights_.emplace_back(reordered);
  }

  std::mutex lock_;
  std::list<std::shared_ptr<const Plan>> plans_;  // the latest first
  std::vector<memory> weights_;
};

// It belongs to the calling thread, so calls may run side by side.
char *scratch_of(size_t bytes) {
  static thread_local std::unique_ptr<void, void (*)(void *)> scratch(nullptr, std::free);
  static thread_local size_t size;
  if (size < bytes) {
    scratch.reset(std::aligned_alloc(ALIGNMENT, bytes));
    size = scratch ? bytes : 0;
    if (!scratch) throw std::bad_alloc();
  }
  return static_cast<char *>(scratch.get());
}

void execute(const Plan &plan, void *const *tensors, dnnl::stream &stream) {
  char *scratch = scratch_of(plan.scratch_bytes);
  std::unordered_map<int, memory> memories{
      {DNNL_ARG_WEIGHTS, plan.weights},
      {DNNL_ARG_SCRATCHPAD, memory(plan.scratchpad, engine(), scratch)}};
  memory given;
  for (auto &argument : plan.arguments) {
    given = memory(argument.given, engine(), tensors[argument.position]);
    auto &wanted = memories[argument.name] =
        argument.reorder ? memory(argument.wanted, engine(), scratch + argument.offset) : given;
    if (argument.reorder && argument.name != DNNL_ARG_DST)
      argument.reorder.execute(stream, given, wanted);
  }
  plan.primitive.execute(stream, memories);
  if (auto &output = plan.arguments.back(); output.reorder)
    output.reorder.execute(stream, memories[DNNL_ARG_DST], given);
}

// With AVX-512, oneDNN's exact GELU gives infinity from 2^127 on, and NaN for infinity.
bool gelu_may_be_wrong(const Layer &layer, void *const *tensors, const Shape *shapes) {
  auto is_gelu = [](auto &step) { return ALGORITHMS[step.op] == algorithm::eltwise_gelu_erf; };
  if (!__builtin_cpu_supports("avx512f") ||
      std::none_of(layer.post_ops, layer.post_ops + layer.count, is_gelu))
    return false;
  int64_t count = 1;
  for (int64_t size : dims_of(shapes[layer.output_position()])) count *= size;
  auto output = static_cast<const float *>(tensors[layer.output_position()]);
  int is_extreme = 0;
  for (int64_t i = 0; i < count; i++) is_extreme |= !std::isfinite(output[i]);
  return is_extreme;
}

const char *run(void *node, void *const *tensors, const Shape *shapes, const Threads *threads) {
  try {
    const Layer &layer = *static_cast<Layer *>(tensors[LAYER]);
    Pool pool(*threads, layer.threads);
    auto stream = dnnl::threadpool_interop::make_stream(engine(), &pool);
    execute(*static_cast<Node *>(node)->plan(tensors, shapes, stream), tensors, stream);
    return gelu_may_be_wrong(layer, tensors, shapes)
               ? "Collage declined a GELU of huge values or NaN: run the bundle's source.onnx."
               : nullptr;
  } catch (const std::exception &error) {
    static thread_local char message[300];
    std::snprintf(message, sizeof message, "Collage could not use oneDNN: %s", error.what());
    return message;
  }
}

}  // namespace

extern "C" const Routine ROUTINE = {
    []() -> void * { return new (std::nothrow) Node; },
    [](void *node) { delete static_cast<Node *>(node); },
    output_shape,
    run,
};

// All that oneDNN needs of GCC 14's libstdc++. It is called when an exception may not go on.
__attribute__((visibility("default"))) void call_terminate(void *) asm("__cxa_call_terminate");
void call_terminate(void *) { std::terminate(); }
