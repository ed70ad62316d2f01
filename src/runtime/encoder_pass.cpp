#include "runtime/encoder_pass.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {
namespace {

// What lasts from one action to the next, on the device's side.
class Encoding {
 public:
  Encoding(const EncoderPass& pass, const ModelRuntime& runtime) : pass_(pass), runtime_(runtime) {}

  void perform(const StageCall& call, const Buffers& buffers) {
    Weights weights = runtime_.weights_of(call, buffers);
    if (pass_.adapter != nullptr) pass_.adapter->apply(call.parameters, weights, {});
    const Block& block = *model_.blocks[call.stage];
    if (!pass_.encoder.has_stage(call.stage)) {
      pass_.take_keys(call.stage, block.encoder_keys(weights, hidden_));
      return;
    }
    const RowForm from = model_.input_of(call.stage);
    const RowForm to = model_.output_of(call.stage);
    if (!context_ || std::exchange(kind_, from.rows) != from.rows) {
      context_.emplace(pass_.encoder, pass_.media, kind_ = from.rows, buffers.device(), pass_.load);
    }
    const Tensor input = hidden_;
    if (!input.defined() || from != to) {
      hidden_ = at::empty({rows_in(pass_.media, to.rows), to.width},
                          at::dtype(scalar_type(precision_)).device(buffers.device()));
    }
    const int64_t rows = hidden_.size(0);
    const int64_t chunks = block.is_row_wise() ? ceil_div(rows, EncoderPass::kChunkRows) : 1;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const Tensor output = hidden_.slice(0, rows * chunk / chunks, rows * (chunk + 1) / chunks);
      Activations activations{from == to ? output : input};
      for (const Edge& edge : block.edges()) {
        activations.edges.push_back(new_rows(output, edge.width, edge.dtype(precision_)));
      }
      block.forward({std::move(activations), call, weights, *context_}, output);
    }
    if (&call == pass_.calls.back() && pass_.take_output) pass_.take_output(hidden_);
  }

 private:
  const EncoderPass& pass_;
  const ModelRuntime& runtime_;
  const Model& model_ = runtime_.model();
  DType precision_ = runtime_.precision();
  std::optional<MediaContext> context_;
  RowKind kind_ = RowKind::kTokens;
  Tensor hidden_;
};

int64_t rows_of_kind(const Encoder& encoder, RowKind kind, int64_t rows) {
  return kind == encoder.row_kind() ? rows : encoder.most_tokens(rows);
}

}  // namespace

void EncoderPass::run(ModelRuntime& runtime) const {
  Encoding encoding(*this, runtime);
  std::vector<std::vector<Use>> groups;
  groups.reserve(calls.size());
  for (const StageCall* call : calls) groups.push_back(call->uses);
  runtime.pager().cancel();
  const size_t done = runtime.run(groups, may_stop, [&](size_t index) {
    runtime.start(runtime.model().stage(calls[index]->stage).name(), groups[index],
                  [&, index](const Buffers& buffers) { encoding.perform(*calls[index], buffers); });
  });
  if (done < groups.size()) throw Stopped();
}

std::vector<const StageCall*> calls_of(const Encoder& encoder, std::span<const StageCall> calls) {
  std::vector<const StageCall*> own;
  for (const StageCall& call : calls) {
    if (encoder.has_stage(call.stage)) own.push_back(&call);
  }
  return own;
}

// An output comes before its input has gone, and leaves a gap of that size.
int64_t encoding_workspace_bytes(const Model& model, const Encoder& encoder, int32_t end_stage,
                                 int64_t rows, const Method& method) {
  int64_t temporaries = 0;
  int64_t widest = 0;
  for (int32_t stage = encoder.first_stage; stage < end_stage; ++stage) {
    const Block& block = *model.blocks[stage];
    const RowForm output = model.output_of(stage);
    int64_t own = rows_of_kind(encoder, model.input_of(stage).rows, rows);
    if (block.is_row_wise()) own = std::min(own, EncoderPass::kChunkRows);
    int64_t bytes = block.forward_workspace_bytes(own, method);
    for (const Edge& edge : block.edges()) {
      bytes += own * edge.width * size_of(edge.dtype(method.precision));
    }
    if (!block.is_row_wise() && !block.edges().empty() && (method.on_gpu || method.references)) {
      bytes += block.workspace_bytes(own, method);  // Attention's own are among these.
    }
    temporaries = std::max(temporaries, bytes);
    widest = std::max(widest, rows_of_kind(encoder, output.rows, rows) * output.width);
  }
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    temporaries = std::max(temporaries, block->encoder_workspace_bytes(rows, method));
  }
  if (method.on_gpu) temporaries += temporaries / 8;
  return temporaries + 2 * widest * size_of(method.precision) + context_bytes(encoder.ropes, rows) +
         kMiB;
}

Work encoding_work(const Model& model, const Encoder& encoder, int32_t end_stage, int64_t rows,
                   int64_t longest) {
  Work work;
  for (int32_t stage = encoder.first_stage; stage < end_stage && rows > 0; ++stage) {
    const RowKind kind = model.input_of(stage).rows;
    work += model.blocks[stage]
                ->work({rows_of_kind(encoder, kind, rows), rows_of_kind(encoder, kind, longest)})
                .forward;
  }
  return work;
}

int64_t context_bytes(std::span<const Rope> ropes, int64_t rows) {
  int64_t frequencies = 0;
  for (const Rope& rope : ropes) {
    frequencies += std::ssize(rope.frequencies) + (rope.axes.empty() ? 0 : 4);
  }
  return rows * (112 + 16 * frequencies);
}

}  // namespace headrace
