// The kernels as XLA custom calls. Shapes are those of ops.py, the only caller.
//
// A program is compiled for a padded number of rows, and told at run time how many are real.
// The kernels compute only those, so padding costs next to nothing.

#include <sys/mman.h>

#include <numeric>
#include <optional>

#include "attention.h"
#include "delta_net.h"
#include "grouped_linear.h"
#include "topk_softmax.h"
#include "xla/ffi/api/ffi.h"

namespace slipstream {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;

int thread_count = 1;

ThreadPool& Pool() {
  // Started inside the first call, so that helpers inherit XLA's floating-point mode.
  // Never destroyed, since they may still be spinning when the process exits.
  static ThreadPool* pool = new ThreadPool(thread_count);
  return *pool;
}

// What the two matmuls have in common. An operand that a call lacks is any other array.
struct Operands {
  F32 x;
  ffi::AnyBuffer weights, scales, zeros;
  F32 gain, bias;
  ffi::Result<F32> out;
  bool residual;  // It is aliased to the result.
  int32_t gate;
  float alpha, limit, epsilon;
  bool normed, rotated, biased;

  // Calls run(dot, args) with the weights' kind of multiply-add.
  template <typename Run>
  ffi::Error Dispatch(const Run& run) {
    const ffi::DataType type = weights.element_type();
    const auto shape = weights.dimensions().last(4);
    LinearArgs args;
    args.x = x.typed_data();
    args.weights = weights.untyped_data();
    args.scales = type == ffi::S8 ? static_cast<const float*>(scales.untyped_data()) : nullptr;
    args.gain = normed ? gain.typed_data() : nullptr;
    args.bias = biased ? bias.typed_data() : nullptr;
    args.out = out->typed_data();
    args.gate = static_cast<Gate>(gate);
    args.alpha = alpha;
    args.limit = limit;
    args.residual = residual;
    args.epsilon = epsilon;
    args.rotated = rotated;
    args.inputs = x.dimensions().back();
    args.padded_inputs = shape[1] * shape[3];
    args.outputs = out->dimensions().back();
    args.blocks = shape[0];
    const int64_t channels = args.outputs * (args.gate == Gate::kNone ? 1 : 2);
    if (args.blocks != CeilDiv(channels, kBlockChannels) || args.padded_inputs < args.inputs ||
        args.padded_inputs % (rotated ? kRotationBlock : kInputUnit) != 0) {
      return ffi::Error::InvalidArgument("the packed weights do not match the input and output");
    }
    if (type == ffi::U8) {
      const int64_t count = scales.dimensions().last(2)[0];
      args.groups = {static_cast<const char*>(scales.untyped_data()),
                     static_cast<const int8_t*>(zeros.untyped_data()), count,
                     __builtin_ctzll(args.padded_inputs / count / Int4Dot::kGroup),
                     static_cast<int>(ffi::ByteWidth(scales.element_type()))};
      scales.element_type() == ffi::U8 ? run(Mxfp4Dot{}, args) : run(Int4Dot{}, args);
    } else if (rotated) {
      run(RotatedDot{}, args);
    } else if (type == ffi::S8) {
      run(Int8Dot{}, args);
    } else if (type == ffi::F32) {
      run(FloatDot<float>{}, args);
    } else {
      run(FloatDot<Bfloat16>{}, args);
    }
    return ffi::Error::Success();
  }
};

int64_t LiveRows(S32 live_rows, F32 x) {
  return std::clamp<int64_t>(*live_rows.typed_data(), 0, x.dimensions()[0]);
}

ffi::Error Multiply(Operands of, int64_t rows, bool zero_padding, const LoraArgs* lora) {
  return of.Dispatch([&](auto dot, LinearArgs& args) {
    args.rows = rows;
    std::optional<LoraTerm> term;
    if (lora) args.lora = &term.emplace(*lora, args);
    Linear<decltype(dot)>(args).Run(Pool());
    if (zero_padding) {
      std::fill(args.out + rows * args.outputs, args.out + of.out->element_count(), 0.0f);
    }
  });
}

ffi::Error RunLinear(F32 x, ffi::AnyBuffer weights, ffi::AnyBuffer scales, ffi::AnyBuffer zeros,
                     F32 gain, F32 bias, S32 live_rows, ffi::RemainingArgs residual,
                     ffi::Result<F32> out, int32_t gate, float alpha, float limit, float epsilon,
                     bool normed, bool rotated, bool biased, bool zero_padding) {
  Operands of{x, weights, scales, zeros, gain, bias, out, !residual.empty(),
              gate, alpha, limit, epsilon, normed, rotated, biased};
  return Multiply(of, LiveRows(live_rows, x), zero_padding, nullptr);
}

ffi::Error RunLoraLinear(F32 x, ffi::AnyBuffer weights, ffi::AnyBuffer scales, ffi::AnyBuffer zeros,
                         F32 gain, F32 bias, S32 live_rows, ffi::AnyBuffer a, ffi::AnyBuffer b,
                         S32 ranks, S32 first_slot, S32 row_slots, ffi::RemainingArgs residual,
                         ffi::Result<F32> out, int32_t gate, float alpha, float limit,
                         float epsilon, bool normed, bool rotated, bool biased, bool zero_padding,
                         ffi::Span<const int32_t> widths) {
  Operands of{x, weights, scales, zeros, gain, bias, out, !residual.empty(),
              gate, alpha, limit, epsilon, normed, rotated, biased};
  const int64_t rows = LiveRows(live_rows, x), channels = out->dimensions()[1] * (gate ? 2 : 1);
  const int32_t* in_use = row_slots.typed_data();
  const int64_t last = rows ? *std::max_element(in_use, in_use + rows) : -1;
  if (last < 0) return Multiply(of, rows, zero_padding, nullptr);

  const int64_t first = *first_slot.typed_data(), slots = a.dimensions()[0];
  const auto from_first = [&](const auto& array) {
    return static_cast<const char*>(array.untyped_data()) + array.size_bytes() / slots * first;
  };
  LoraArgs lora{from_first(a), from_first(b), reinterpret_cast<const int32_t*>(from_first(ranks)),
                widths.begin(), in_use};
  lora.parts = ranks.dimensions()[1];
  lora.highest_rank = b.dimensions()[2];
  lora.inputs = a.dimensions()[2];
  lora.blocks = b.dimensions()[1];
  lora.float32 = a.element_type() == ffi::F32;
  if (first < 0 || first + last >= slots || lora.inputs < x.dimensions()[1] ||
      lora.blocks != CeilDiv(channels, kBlockChannels) ||
      std::accumulate(widths.begin(), widths.end(), int64_t{0}) != channels) {
    return ffi::Error::InvalidArgument("an adapter's slot or shape does not match the matmul");
  }
  return Multiply(of, rows, zero_padding, &lora);
}

// The input's rank says whether a row's choices share it, and the result's whether they are summed.
ffi::Error RunGroupedLinear(F32 x, ffi::AnyBuffer weights, ffi::AnyBuffer scales,
                            ffi::AnyBuffer zeros, F32 gain, F32 bias, S32 choices,
                            F32 choice_weights, ffi::RemainingArgs residual, ffi::Result<F32> out,
                            int32_t gate, float alpha, float limit, float epsilon, bool normed,
                            bool rotated, bool biased) {
  const Routing routing{choices.typed_data(),
                        out->dimensions().size() == 2 ? choice_weights.typed_data() : nullptr,
                        choices.dimensions()[0],
                        choices.dimensions()[1],
                        weights.dimensions()[0],
                        x.dimensions().size() == 2};
  Operands of{x, weights, scales, zeros, gain, bias, out, !residual.empty(),
              gate, alpha, limit, epsilon, normed, rotated, biased};
  return of.Dispatch(
      [&](auto dot, LinearArgs& args) { RunGrouped<decltype(dot)>(args, routing, Pool()); });
}

ffi::Error RunTopKSoftmax(F32 logits, S32 live_rows, ffi::Result<S32> choices,
                          ffi::Result<F32> weights, bool renormalize) {
  const int64_t experts = logits.dimensions()[1], k = choices->dimensions()[1];
  std::fill_n(choices->typed_data(), choices->element_count(), -1);
  for (int64_t row = 0, rows = LiveRows(live_rows, logits); row < rows; ++row) {
    TopKSoftmax(logits.typed_data() + row * experts, experts, k, renormalize,
                choices->typed_data() + row * k, weights->typed_data() + row * k);
  }
  return ffi::Error::Success();
}

// The page table is data, and a wrong entry would be a wild write.
bool InBounds(const AttentionArgs& a, int64_t tokens, int64_t pages) {
  for (int64_t span = 0; span < a.spans; ++span) {
    const int64_t begin = a.span_starts[span], end = a.span_starts[span + 1];
    if (begin < 0 || end <= begin || end > tokens || a.positions[begin] < 0) return false;
    const int64_t used = CeilDiv(a.positions[begin] + end - begin, a.page_size);
    if (used > a.table_width) return false;
    const int32_t* row = a.page_table + span * a.table_width;
    if (std::any_of(row, row + used, [&](int32_t p) { return p < 0 || p >= pages; })) return false;
  }
  return true;
}

ffi::Error RunAttention(F32 qkv, F32 cos, F32 sin, F32 sinks, S32 positions, S32 span_starts,
                        S32 page_table, S32 live_spans,
                        ffi::RemainingArgs /* aliased to the results */, ffi::Result<F32> out,
                        ffi::Result<ffi::AnyBuffer> cache, ffi::RemainingRets scales,
                        int32_t window, float soft_cap, bool has_sinks) {
  AttentionArgs args;
  args.qkv = qkv.typed_data();
  args.cos = cos.typed_data();
  args.sin = sin.typed_data();
  args.sinks = has_sinks ? sinks.typed_data() : nullptr;
  args.positions = positions.typed_data();
  args.span_starts = span_starts.typed_data();
  args.page_table = page_table.typed_data();
  args.cache = cache->untyped_data();
  args.scales = scales.empty() ? nullptr : scales.get<F32>(0).value()->typed_data();
  args.window = window;
  args.soft_cap = soft_cap;
  args.out = out->typed_data();
  args.spans = std::clamp<int64_t>(*live_spans.typed_data(), 0, page_table.dimensions()[0]);
  args.table_width = page_table.dimensions()[1];
  args.head_size = 2 * cos.dimensions()[1];
  args.heads = out->dimensions()[1] / args.head_size;
  args.kv_heads = cache->dimensions()[1];
  args.page_size = cache->dimensions()[3];
  args.padded_head_size = cache->dimensions()[4];
  if (!InBounds(args, qkv.dimensions()[0], cache->dimensions()[0])) {
    return ffi::Error::InvalidArgument("a span or a page lies outside the batch or the cache");
  }
  Attend(args, cache->element_type() == ffi::F32, Pool());
  return ffi::Error::Success();
}

bool InBounds(const DeltaNetArgs& a, int64_t tokens, int64_t states) {
  const auto exists = [&](int32_t state) { return state >= 0 && state < states; };
  for (int64_t span = 0; span < a.spans; ++span) {
    const int64_t begin = a.span_starts[span], end = a.span_starts[span + 1];
    if (begin < 0 || end <= begin || end > tokens || !exists(a.indices[2 * span + 1])) return false;
    if (a.positions[begin] != 0 && !exists(a.indices[2 * span])) return false;
  }
  return true;
}

ffi::Error RunDeltaNet(F32 qkvz, F32 ba, F32 kernel, F32 a_log, F32 dt_bias, F32 gain,
                       S32 positions, S32 span_starts, S32 indices, S32 live_spans,
                       ffi::RemainingArgs /* aliased to the results */, ffi::Result<F32> out,
                       ffi::Result<F32> conv, ffi::Result<F32> recurrent, int32_t key_heads,
                       float epsilon) {
  DeltaNetArgs args{qkvz.typed_data(),      ba.typed_data(),          kernel.typed_data(),
                    a_log.typed_data(),     dt_bias.typed_data(),     gain.typed_data(),
                    positions.typed_data(), span_starts.typed_data(), indices.typed_data(),
                    conv->typed_data(),     recurrent->typed_data(),  out->typed_data()};
  args.spans = std::clamp<int64_t>(*live_spans.typed_data(), 0, indices.dimensions()[0]);
  args.key_heads = key_heads;
  args.value_heads = recurrent->dimensions()[1];
  args.key_size = recurrent->dimensions()[2];
  args.value_size = gain.dimensions()[0];
  args.padded_value_size = recurrent->dimensions()[3];
  args.taps = conv->dimensions()[1] + 1;
  args.channels = conv->dimensions()[2];
  args.epsilon = epsilon;
  const int64_t states = std::min(conv->dimensions()[0], recurrent->dimensions()[0]);
  if (!InBounds(args, qkvz.dimensions()[0], states)) {
    return ffi::Error::InvalidArgument("a span or a state lies outside the batch or the cache");
  }
  GatedDeltaNet(args, Pool());
  return ffi::Error::Success();
}

// Writes nothing, so the system backs a page of the cache with memory only once it is used.
ffi::Error RunAllocate(ffi::Result<ffi::AnyBuffer> cache) {
#if defined(MADV_HUGEPAGE)
  // In ordinary pages, each strip would cost a fault to write and a page walk to read.
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t start = reinterpret_cast<intptr_t>(cache->untyped_data());
  const int64_t first = RoundUp(start, kHugePage), bytes = start + cache->size_bytes() - first;
  if (bytes >= kHugePage) {
    madvise(reinterpret_cast<void*>(first), bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
  return ffi::Error::Success();
}

}  // namespace

// Everything else is hidden, so that several variants can be loaded into one process.
#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT XLA_FFI_Error* slipstream_linear(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Arg<F32>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                             .Arg<ffi::AnyBuffer>().Arg<F32>().Arg<F32>().Arg<S32>()
                             .RemainingArgs().Ret<F32>()
                             .Attr<int32_t>("gate").Attr<float>("alpha").Attr<float>("limit")
                             .Attr<float>("epsilon").Attr<bool>("normed").Attr<bool>("rotated")
                             .Attr<bool>("biased").Attr<bool>("zero_padding")
                             .To(RunLinear).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* slipstream_lora_linear(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Arg<F32>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                             .Arg<ffi::AnyBuffer>().Arg<F32>().Arg<F32>().Arg<S32>()
                             .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<S32>().Arg<S32>()
                             .Arg<S32>().RemainingArgs().Ret<F32>()
                             .Attr<int32_t>("gate").Attr<float>("alpha").Attr<float>("limit")
                             .Attr<float>("epsilon").Attr<bool>("normed").Attr<bool>("rotated")
                             .Attr<bool>("biased").Attr<bool>("zero_padding")
                             .Attr<ffi::Span<const int32_t>>("widths")
                             .To(RunLoraLinear).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* slipstream_grouped_linear(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Arg<F32>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                             .Arg<ffi::AnyBuffer>().Arg<F32>().Arg<F32>().Arg<S32>().Arg<F32>()
                             .RemainingArgs().Ret<F32>()
                             .Attr<int32_t>("gate").Attr<float>("alpha").Attr<float>("limit")
                             .Attr<float>("epsilon").Attr<bool>("normed").Attr<bool>("rotated")
                             .Attr<bool>("biased")
                             .To(RunGroupedLinear).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* slipstream_topk_softmax(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Arg<F32>().Arg<S32>().Ret<S32>().Ret<F32>().Attr<bool>("renormalize")
                             .To(RunTopKSoftmax).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* slipstream_attention(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
                             .Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>().RemainingArgs()
                             .Ret<F32>().Ret<ffi::AnyBuffer>().RemainingRets()
                             .Attr<int32_t>("window").Attr<float>("soft_cap")
                             .Attr<bool>("has_sinks")
                             .To(RunAttention).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* slipstream_delta_net(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
                             .Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>().RemainingArgs()
                             .Ret<F32>().Ret<F32>().Ret<F32>()
                             .Attr<int32_t>("key_heads").Attr<float>("epsilon")
                             .To(RunDeltaNet).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* slipstream_allocate(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind().Ret<ffi::AnyBuffer>().To(RunAllocate).release();
  return handler->Call(frame);
}

EXPORT void slipstream_set_threads(int threads) { thread_count = threads; }

// In the order of the fields of ops.PackingLayout.
EXPORT const int32_t* slipstream_layout() {
  static const int32_t layout[] = {kBlockChannels, kInputUnit, Int8Dot::kDepth, Int8Dot::kOffset,
                                   kStrip};
  return layout;
}

}  // namespace slipstream
