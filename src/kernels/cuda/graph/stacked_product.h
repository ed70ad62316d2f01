#pragma once

#include "kernels/cuda/access.h"

// The typed product with many small matrices. A block makes a square of the result from slices of
// both operands in shared memory, and each thread keeps a smaller square of it in registers.
namespace headrace::cuda {

inline constexpr int kSquare = 64;
inline constexpr int kSliceDepth = 16;
inline constexpr int kSquareThreads = 16;  // Along each side.
inline constexpr int kOwnSquare = kSquare / kSquareThreads;

static_assert(kSquareThreads * kSquareThreads == kThreads);

struct SquareShape {
  int64_t rows = 0;  // At most kSquare of these two are made.
  int64_t cols = 0;
  int64_t depth = 0;
  // Whether an operand's neighbours in memory are along the depth.
  bool left_along_depth = false;
  bool right_along_depth = false;
};

using Slice = float[kSliceDepth][kSquare + 1];

template <class Read>
__device__ __forceinline__ void fill_slice(Slice& slice, int64_t lines, int64_t first,
                                           int64_t depth, bool along_depth, const Read& read) {
  for (int i = static_cast<int>(threadIdx.x); i < kSquare * kSliceDepth; i += kThreads) {
    const int line = along_depth ? i / kSliceDepth : i % kSquare;
    const int step = along_depth ? i % kSliceDepth : i / kSquare;
    slice[step][line] = line < lines && first + step < depth ? read(line, first + step) : 0;
  }
}

// finish(row, col, sum of left(row, step) right(col, step)). Every thread of the block calls it.
template <class Left, class Right, class Finish>
__device__ __forceinline__ void multiply_square(const SquareShape& shape, const Left& left,
                                                const Right& right, const Finish& finish) {
  __shared__ Slice lefts;
  __shared__ Slice rights;
  const int row = static_cast<int>(threadIdx.x) / kSquareThreads;
  const int col = static_cast<int>(threadIdx.x) % kSquareThreads;
  float sums[kOwnSquare][kOwnSquare] = {};
  for (int64_t first = 0; first < shape.depth; first += kSliceDepth) {
    fill_slice(lefts, shape.rows, first, shape.depth, shape.left_along_depth, left);
    fill_slice(rights, shape.cols, first, shape.depth, shape.right_along_depth, right);
    __syncthreads();
    HEADRACE_EACH_OF(step, kSliceDepth) {
      HEADRACE_EACH_OF(r, kOwnSquare) {
        HEADRACE_EACH_OF(c, kOwnSquare) {
          sums[r][c] +=
              lefts[step][row + r * kSquareThreads] * rights[step][col + c * kSquareThreads];
        }
      }
    }
    __syncthreads();
  }
  HEADRACE_EACH_OF(r, kOwnSquare) {
    HEADRACE_EACH_OF(c, kOwnSquare) {
      const int own_row = row + r * kSquareThreads;
      const int own_col = col + c * kSquareThreads;
      if (own_row < shape.rows && own_col < shape.cols) finish(own_row, own_col, sums[r][c]);
    }
  }
}

struct SquarePlace {
  int64_t run = 0;
  int64_t block = 0;
  int64_t row = 0;
  int64_t col = 0;
};

// Where each block of each run's matrix has a result of up to `rows` rows.
inline int64_t count_squares(const StackedArgs& args, int64_t rows) {
  return args.run_count * args.weights.blocks * groups_of(rows, kSquare) *
         groups_of(args.weights.out, kSquare);
}

__device__ __forceinline__ SquarePlace this_square(const MatrixStack& stack, int64_t rows) {
  const int64_t across = groups_of(stack.out, kSquare);
  const int64_t down = groups_of(rows, kSquare);
  const int64_t matrix = blockIdx.x / (across * down);
  return {matrix / stack.blocks, matrix % stack.blocks, blockIdx.x / across % down * kSquare,
          blockIdx.x % across * kSquare};
}

__global__ void __launch_bounds__(kThreads) stacked_product_kernel(StackedArgs args) {
  const MatrixStack& stack = args.weights;
  const SquarePlace at = this_square(stack, kMaxRunItems);
  const ItemRun run = args.runs[at.run];
  const int64_t first = run.begin + at.row;
  if (first >= run.end) return;
  multiply_square(
      {run.end - first, stack.out - at.col, stack.in, true, stack.out_stride != 1},
      [&](int row, int64_t step) { return args.x.of(first + row)[at.block * stack.in + step]; },
      [&](int col, int64_t step) { return *stack.at(run.type, at.block, step, at.col + col); },
      [&](int row, int col, float sum) {
        float* out = args.y.of(first + row) + at.block * stack.out + at.col + col;
        if (args.y.rows != nullptr) {
          atomicAdd(out, sum);
        } else {
          *out = args.adds ? *out + sum : sum;
        }
      });
}

__global__ void __launch_bounds__(kThreads) stacked_gradient_kernel(StackedArgs args) {
  const MatrixStack& stack = args.weights;
  const SquarePlace at = this_square(stack, stack.in);
  const ItemRun run = args.runs[at.run];
  multiply_square(
      {stack.in - at.row, stack.out - at.col, run.end - run.begin},
      [&](int row, int64_t step) {
        return args.x.of(run.begin + step)[at.block * stack.in + at.row + row];
      },
      [&](int col, int64_t step) {
        return args.y.of(run.begin + step)[at.block * stack.out + at.col + col];
      },
      [&](int row, int col, float sum) {
        *stack.at(at.run, at.block, at.row + row, at.col + col) = sum;
      });
}

inline void stacked_product(const StackedArgs& args) {
  launch(stacked_product_kernel, count_squares(args, kMaxRunItems), args);
}

inline void stacked_gradient(const StackedArgs& args) {
  launch(stacked_gradient_kernel, count_squares(args, args.weights.in), args);
}

}  // namespace headrace::cuda
