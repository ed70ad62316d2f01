#include "ops/attention/paged_attention.h"

#include "base/error.h"
#include "base/sizes.h"
#include "ops/attention/flash_attention.h"
#include "ops/attention/gathered_blocks.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

// A GPU's kernel splits the keys until it has about this many tasks, of at least this many keys.
constexpr int64_t kGpuTasks = 1024;
constexpr int64_t kGpuTaskKeys = 256;
constexpr int64_t kRowFields = sizeof(PagedRow) / sizeof(int32_t);

class PagedCall {
 public:
  using Run = PagedRows::Run;

  PagedCall(const AttentionShape& shape, const PagedRows& rows, const Tensor& blocks,
            const Qkv& qkv, const Tensor& out, const Tensor& lse)
      : shape_(shape), rows_(rows), blocks_(blocks), qkv_(qkv), out_(out), lse_(lse) {
    const int64_t tokens = rows.rows().size(0);
    const at::ScalarType type = is_int8() ? qkv.q.scalar_type() : blocks.scalar_type();
    HEADRACE_CHECK(cache_.kv_heads > 0 && cache_.heads % cache_.kv_heads == 0 &&
                       shape.head_dim <= kMaxHeadDim && blocks.size(1) >= block_size(),
                   "paged attention: {} heads and {} key heads of size {} do not fit blocks of {}",
                   cache_.heads, cache_.kv_heads, shape.head_dim, blocks.size(1));
    expect_rows("paged attention", "q", qkv.q, tokens, cache_.heads * shape.head_dim, type);
    expect_rows("paged attention", "k", qkv.k, tokens, cache_.kv_heads * shape.head_dim, type);
    expect_rows("paged attention", "v", qkv.v, tokens, qkv.k.size(1), type);
    expect_rows("paged attention", "the result", out, tokens, qkv.q.size(1), type);
    expect_rows("paged attention", "lse", lse, tokens, cache_.heads, at::kFloat);
  }

  // Null for the reference.
  const Kernels* kernels() const {
    if (!out_.is_cpu() && shape_.head_dim > kGpuPagedHeadDim) return nullptr;
    return kernels_for(Operation::kPagedAttention,
                       {qkv_.q, qkv_.k, qkv_.v, out_, lse_, blocks_, rows_.rows()});
  }

  PagedArgs args(int64_t begin, int64_t end) const {
    const auto part = [&](const Tensor& all) {
      if (!all.defined()) return Matrix();
      Matrix matrix = to_matrix(all);
      matrix.data = static_cast<char*>(matrix.data) + begin * all.stride(0) * all.element_size();
      matrix.rows = end - begin;
      return matrix;
    };
    const Tensor& copies = rows_.copies();
    return {part(qkv_.q),
            part(qkv_.k),
            part(qkv_.v),
            part(out_),
            to_matrix(is_int8() ? blocks_.view(at::kBFloat16) : blocks_),
            static_cast<const PagedRow*>(rows_.rows().data_ptr()) + begin,
            rows_.tables().data_ptr<int32_t>(),
            shape_.head_dim,
            shape_.window,
            shape_.scale(),
            part(lse_),
            copies.defined() ? static_cast<const PartialBlockCopy*>(copies.data_ptr()) : nullptr,
            copies.defined() ? copies.size(0) : 0,
            shape_.mask != Mask::kCausal,
            is_int8()};
  }

  void attend_on_gpu(const Kernels& kernels, std::span<const Run> runs) const {
    if (runs.empty()) return;
    PagedArgs own = args(runs.front().first_row, runs.back().first_row + runs.back().tokens);
    const int64_t keys = std::ranges::max_element(runs, {}, &Run::keys)->keys();
    own.splits =
        std::min(ceil_div(kGpuTasks, own.q.rows * cache_.kv_heads), ceil_div(keys, kGpuTaskKeys));
    const Tensor partials =
        out_.new_empty({own.q.rows, cache_.heads, own.splits, shape_.head_dim + 2}, at::kFloat);
    own.partials = partials.data_ptr<float>();
    kernels.paged_attention(own);
  }

  void store_gathered(const Run& run) const {
    if (run.copy) blocks_[run.copy->to].copy_(blocks_[run.copy->from]);
    const int64_t first = std::max(run.position, run.stored);
    if (first >= run.keys()) return;
    const auto fresh = [&](const Tensor& all) {
      return own(all, run).slice(0, first - run.position);
    };
    const Tensor table = table_of(run).slice(0, first / kBlockTokens);
    const GatheredBlocks gathered(blocks_, table, cache_);
    blocks_.narrow(1, 0, block_size())
        .index_copy_(0, table, gathered.write(first % kBlockTokens, fresh(qkv_.k), fresh(qkv_.v)));
  }

  void attend_gathered(const Run& run) const {
    const auto [k, v] = GatheredBlocks(blocks_, table_of(run).slice(0, run.first_block), cache_)
                            .read(run.keys() - run.first_block * kBlockTokens, out_.scalar_type());
    const Qkv qkv{own(qkv_.q, run), k, v};
    const Attended attended{own(out_, run), lse_.defined() ? own(lse_, run) : lse_};
    AttentionShape shape = shape_;
    shape.mask = shape_.mask != Mask::kCausal && run.seen_keys > 0 ? Mask::kNone : Mask::kCausal;
    if (takes_flash(run)) {
      flash_attention_of_last(shape, run.starts, qkv, attended);
    } else {
      attention_of_last(shape, qkv, attended);
    }
  }

  bool takes_flash(const Run& run) const {
    return run.starts.defined() && flash_takes(out_.scalar_type(), shape_.head_dim) &&
           kernels_for(Operation::kAttention, {out_}) != nullptr;
  }

 private:
  bool is_int8() const { return blocks_.scalar_type() == at::kByte; }
  int64_t block_size() const { return cache_.block_size(blocks_.scalar_type()); }
  static Tensor own(const Tensor& all, const Run& run) {
    return all.narrow(0, run.first_row, run.tokens);
  }
  // ATen's gather on a CPU, which the fake CUDA runs, misreads an expanded index of int32.
  Tensor table_of(const Run& run) const {
    return rows_.tables().narrow(0, run.table, ceil_div(run.keys(), kBlockTokens)).to(at::kLong);
  }

  const AttentionShape& shape_;
  const PagedRows& rows_;
  const Tensor& blocks_;
  const Qkv& qkv_;
  const Tensor& out_;
  const Tensor& lse_;
  CacheShape cache_{qkv_.q.size(1) / shape_.head_dim, qkv_.k.size(1) / shape_.head_dim,
                    shape_.head_dim};
};

}  // namespace

PagedRows::PagedRows(std::span<const TokenRun> runs, c10::Device device) {
  std::vector<int32_t> rows;
  std::vector<int32_t> tables;
  std::vector<int32_t> copies;
  for (const TokenRun& given : runs) {
    Run& run = runs_.emplace_back(Run{std::ssize(rows) / kRowFields, given.position, given.tokens,
                                      given.stored, std::ssize(tables), given.seen_keys});
    const int64_t blocks = ceil_div(run.keys(), kBlockTokens);
    HEADRACE_CHECK(run.tokens > 0 && blocks <= std::ssize(given.blocks),
                   "paged attention: {} blocks cannot hold {} tokens", given.blocks.size(),
                   run.keys());
    tables.insert(tables.end(), given.blocks.begin(), given.blocks.begin() + blocks);
    while (given.blocks[run.first_block] < 0) ++run.first_block;
    if (given.lender >= 0) {
      run.copy = {given.lender, given.blocks[run.position / kBlockTokens],
                  static_cast<int32_t>(run.position % kBlockTokens)};
      copies.insert(copies.end(), {run.copy->from, run.copy->to, run.copy->tokens});
    }
    const auto keys = static_cast<int32_t>(run.keys());
    for (int64_t token = 0; token < run.tokens; ++token) {
      const int32_t position = std::min(static_cast<int32_t>(run.position + token), keys - 1);
      rows.insert(rows.end(), {static_cast<int32_t>(run.table), position,
                               position >= run.stored ? given.blocks[position / kBlockTokens] : -1,
                               run.seen_keys > 0 ? keys - 1 - position : 0});
    }
    if (!device.is_cpu() && run.tokens >= kLongRun) {
      const auto held = static_cast<int32_t>(keys - run.first_block * kBlockTokens);
      run.starts = to_int32({0, static_cast<int32_t>(run.tokens), 0, held}, device).view({2, 2});
    }
  }
  rows_ = to_int32(rows, device).view({-1, kRowFields});
  tables_ = to_int32(tables, device);
  if (!copies.empty()) copies_ = to_int32(copies, device).view({-1, 3});
}

void paged_attention(const AttentionShape& shape, const PagedRows& rows, const Tensor& blocks,
                     const Qkv& qkv, const Tensor& out, const Tensor& lse) {
  const PagedCall call(shape, rows, blocks, qkv, out, lse);
  const Kernels* kernels = call.kernels();
  if (kernels == nullptr) {
    for (const PagedRows::Run& run : rows.runs()) {
      call.store_gathered(run);
      call.attend_gathered(run);
    }
    return;
  }
  const PagedArgs all = call.args(0, out.size(0));
  kernels->paged_store(all);
  if (out.is_cpu()) {
    kernels->paged_attention(all);
    return;
  }
  auto first = rows.runs().begin();
  for (auto run = first; run != rows.runs().end(); ++run) {
    if (!call.takes_flash(*run)) continue;
    call.attend_on_gpu(*kernels, {first, run});
    call.attend_gathered(*run);
    first = run + 1;
  }
  call.attend_on_gpu(*kernels, {first, rows.runs().end()});
}

void store_in_blocks(const AttentionShape& shape, const PagedRows& rows, const Tensor& blocks,
                     const Tensor& k, const Tensor& v) {
  const Qkv qkv{k, k, v};
  const Tensor no_lse;
  const PagedCall call(shape, rows, blocks, qkv, k, no_lse);
  if (const Kernels* kernels = call.kernels()) {
    kernels->paged_store(call.args(0, k.size(0)));
    return;
  }
  for (const PagedRows::Run& run : rows.runs()) call.store_gathered(run);
}

int64_t paged_attention_workspace_bytes(int64_t tokens, int64_t keys, const CacheShape& shape,
                                        const Method& method) {
  const bool reference = method.references || (method.on_gpu && shape.head_dim > kGpuPagedHeadDim);
  if (!reference && !method.on_gpu) return 0;
  const int64_t gathered =
      3 * ceil_div(keys, kBlockTokens) * shape.block_values() * size_of(method.precision);
  const int64_t partials =
      (tokens * shape.heads + kGpuTasks * shape.heads / shape.kv_heads) * (shape.head_dim + 2) * 4;
  return gathered + partials +
         (reference ? last_attention_workspace_bytes(std::min(tokens, keys), keys, shape.heads,
                                                     shape.kv_heads, shape.head_dim)
                    : 0);
}

}  // namespace headrace
