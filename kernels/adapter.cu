// Adds the changes of LoRA adapters to a linear layer's outputs: `out += x · downᵀ · upᵀ`.
//
// A block takes a tile of up to 16 rows that have one adapter. It finds that adapter's weights
// through the tile, so one graph serves any mix of adapters. The grids are (blocks, tiles).
#include "chunks.cuh"

constexpr int ADAPTER_WARPS = 8;
constexpr int ADAPTER_THREADS = ADAPTER_WARPS * WARP;
constexpr int TILE_TOKENS = 16;
// A warp computes this many outputs, from this many inputs at a time.
constexpr int SLICE = 32;

// These two mirror crates/cuda/src/adapter.rs. The weights are bf16, and padded with zeros.
struct Change {
  // There is a row for each of `rank`, which is as wide as the stride of `x`.
  u64 down;
  // There is a row of `rank` weights for each output.
  u64 up;
  // This is a multiple of SLICE, and zero if the adapter leaves the layer as it is.
  int rank;
  int padding;
};

struct AdaptedTile {
  // There is a Change for each layer.
  u64 changes;
  int first_row;
  // This is zero in the entries that only pad the grid.
  int rows;

  DEVICE Change change(int layer) const { return reinterpret_cast<const Change*>(follow(changes))[layer]; }

  // Rows beyond the tile repeat its last.
  DEVICE int row(int index) const { return first_row + min(index, rows - 1); }
};

// Lane 4r + c has outputs 8c to 8c + 7 of a warp's slice, in rows r and r + 8 of the tile.
struct SliceSums {
  float sums[4][4] = {};

  // Adds the products of 32 columns. A lane gives eight of them in each of its two rows. `weights`
  // has those columns of the slice's first output.
  DEVICE void add(uint4 upper, uint4 lower, const uint4* weights, int row_chunks, int lane) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      // This order of the outputs leaves each lane with consecutive ones.
      const int output = lane / 8 * CHUNK + 2 * pair + lane / 4 % 2;
      const uint4 own = weights[output * row_chunks + lane % 4];
      mma_bf16(sums[pair], {upper.x, lower.x, upper.y, lower.y}, own.x, own.y);
      mma_bf16(sums[pair], {upper.z, lower.z, upper.w, lower.w}, own.z, own.w);
    }
  }

  DEVICE Chunk of_row(int half) const {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) chunk.at[i] = sums[i / 2][2 * half + i % 2];
    return chunk;
  }
};

// Computes `x · downᵀ`. A block takes a slice of the rank, and `splits` blocks share the columns.
// Each token has a row of `coefficients` for each of those.
KERNEL(ADAPTER_THREADS)
void shrink_to_rank(const AdaptedTile* tiles, int layer, Rows x, int splits, Rows coefficients) {
  __shared__ Chunk of_warp[ADAPTER_WARPS][TILE_TOKENS][SLICE / CHUNK];
  await_inputs();
  const AdaptedTile tile = tiles[blockIdx.y];
  if (tile.rows == 0) return;
  const Change change = tile.change(layer);
  const int first_output = blockIdx.x / splits * SLICE;
  if (first_output >= change.rank) return;

  const int warp = threadIdx.x / WARP;
  const int lane = threadIdx.x % WARP;
  const int split = blockIdx.x % splits;
  const int row_chunks = x.stride / CHUNK;
  const uint4* upper = static_cast<const uint4*>(x.data) + tile.row(lane / 4) * row_chunks + lane % 4;
  const uint4* lower = static_cast<const uint4*>(x.data) + tile.row(lane / 4 + 8) * row_chunks + lane % 4;
  const uint4* down = follow(change.down) + first_output * row_chunks;
  SliceSums sums;
#pragma unroll 4
  for (int turn = split * ADAPTER_WARPS + warp; turn < x.stride / SLICE; turn += splits * ADAPTER_WARPS) {
    const int chunk = turn * (SLICE / CHUNK);
    sums.add(upper[chunk], lower[chunk], down + chunk, row_chunks, lane);
  }
  of_warp[warp][lane / 4][lane % 4] = sums.of_row(0);
  of_warp[warp][lane / 4 + 8][lane % 4] = sums.of_row(1);
  __syncthreads();

  const int token = threadIdx.x / 4;
  if (token >= tile.rows) return;
  Chunk total = {};
#pragma unroll
  for (int other = 0; other < ADAPTER_WARPS; ++other) total = total + of_warp[other][token][lane % 4];
  store(in_f32(coefficients), tile.row(token) * splits + split, first_output + lane % 4 * CHUNK, total);
}

DEVICE uint4 summed_coefficients(Rows coefficients, int splits, int row, int column) {
  Chunk total = {};
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    total = total + unpack(fetch(in_f32(coefficients), row * splits + split, column));
  }
  return to_bf16(total);
}

// Adds `coefficients · upᵀ` to `out`. Each warp takes a slice of the outputs.
KERNEL(ADAPTER_THREADS)
void expand_from_rank(const AdaptedTile* tiles, int layer, Rows coefficients, int splits, Rows out, int width) {
  await_inputs();
  const AdaptedTile tile = tiles[blockIdx.y];
  const int first_output = (blockIdx.x * ADAPTER_WARPS + threadIdx.x / WARP) * SLICE;
  if (tile.rows == 0 || first_output >= width) return;
  const Change change = tile.change(layer);
  if (change.rank == 0) return;

  const int lane = threadIdx.x % WARP;
  const int row_chunks = change.rank / CHUNK;
  SliceSums sums;
  for (int first = 0; first < change.rank; first += SLICE) {
    const int column = first + lane % 4 * CHUNK;
    const uint4 upper = summed_coefficients(coefficients, splits, tile.row(lane / 4), column);
    const uint4 lower = summed_coefficients(coefficients, splits, tile.row(lane / 4 + 8), column);
    sums.add(upper, lower, follow(change.up) + first_output * row_chunks + first / CHUNK, row_chunks, lane);
  }

  const int column = first_output + lane % 4 * CHUNK;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = lane / 4 + 8 * half;
    if (token >= tile.rows) continue;
    const Chunk sum = load(out, tile.row(token), column) + sums.of_row(half);
    store(out, tile.row(token), column, keep_first(sum, width - column));
  }
}
