// The kernels that treat each row by itself.
#include "chunks.cuh"
#include "reduce.cuh"

constexpr int ROW_THREADS = 256;

// For a grid of (chunks of a row / threads, rows).
DEVICE int own_column() { return (blockIdx.x * ROW_THREADS + threadIdx.x) * CHUNK; }

KERNEL(ROW_THREADS)
void gather_rows(Rows from, const int* rows, Rows out, int width) {
  const int row = blockIdx.y, column = own_column();
  if (column < width) store(out, row, column, load(from, rows[row], column));
}

KERNEL(ROW_THREADS)
void add_bias(Rows x, Rows bias, int width) {
  const int row = blockIdx.y, column = own_column();
  if (column < width) store(x, row, column, load(x, row, column) + load(bias, 0, column));
}

// A row of `gate_up` holds `width` gates, and then as many values.
KERNEL(ROW_THREADS)
void gated_silu(Rows gate_up, Rows out, int width) {
  const int row = blockIdx.y, column = own_column(), count = width - column;
  if (count <= 0) return;
  const auto gated = [](float gate, float up) { return gate / (1.0f + expf(-gate)) * up; };
  store(out, row, column, map(gated, load(gate_up, row, column, count), load(gate_up, row, width + column, count)));
}

// Adds `delta` to `residual`, unless it is null, and normalizes the sum into `out`. One block for each row.
KERNEL(ROW_THREADS)
void add_norm(Rows residual, Rows delta, Rows gain, float epsilon, Rows out, int width) {
  const int row = blockIdx.x, first = threadIdx.x * CHUNK;
  float squares = 0.0f;
  for (int column = first; column < width; column += ROW_THREADS * CHUNK) {
    Chunk sum = load(residual, row, column);
    if (delta.data) {
      sum = sum + load(delta, row, column);
      store(residual, row, column, sum);
    }
    squares += sum_of_squares(sum);
  }
  const float scale = rsqrtf(reduce_block<ROW_THREADS, Sum>(squares) / width + epsilon);
  for (int column = first; column < width; column += ROW_THREADS * CHUNK) {
    store(out, row, column, load(residual, row, column) * scale * load(gain, 0, column), width - column);
  }
}
