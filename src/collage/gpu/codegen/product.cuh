// A convolution or a product as one implicit GEMM on Hopper's tensor cores. See product.py.

constexpr int THREADS = 2 * TILE_ROWS;  // A warpgroup has 64 rows.
constexpr int STEP = 64;                // of the depth, for each stage
constexpr bool IS_SPLIT = is_same<Data, float>;
constexpr int ROWS = IMAGES * OUT_HEIGHT * OUT_WIDTH, DEPTH = TAPS_Y * TAPS_X * CHANNELS;
constexpr int STEPS = ceil_div(DEPTH, STEP) / PARTS;
constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS);
constexpr bool IS_POINTWISE = TAPS_Y * TAPS_X == 1 && HEIGHT == OUT_HEIGHT && WIDTH == OUT_WIDTH &&
                              STRIDE_Y * STRIDE_X == 1;

constexpr int ROW_BYTES = STEP * sizeof(Data), DATA_BYTES = TILE_ROWS * ROW_BYTES;
constexpr int PLANE_BYTES = TILE_COLUMNS * STEP * 2, WEIGHT_BYTES = (1 + IS_SPLIT) * PLANE_BYTES;
constexpr int STAGE_BYTES = DATA_BYTES + WEIGHT_BYTES;
constexpr int CHUNKS = ROW_BYTES / 16, OWN_ROWS = TILE_ROWS * CHUNKS / THREADS;
// Products that may still run while the next stage is awaited. Registers cannot be refilled so.
constexpr int LAG = !IS_SPLIT && STAGES > 2;
constexpr int AHEAD = STEPS <= STAGES ? STEPS : STAGES - 1 - LAG;

constexpr int PITCH = TILE_COLUMNS + 8;  // of the sums in shared memory
constexpr int ITEMS = TILE_ROWS * TILE_COLUMNS / VECTOR;
constexpr int OWN_ITEMS = ceil_div(ITEMS, THREADS * PARTS), BATCH = least(OWN_ITEMS, 4);

// Rows of 128 bytes in groups of eight, swizzled.
inline Descriptor describe(const char* tile) {
  return (shared_address(tile) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// Where a row keeps its 16-byte chunk, so that neither wgmma nor a warp meets a bank twice.
inline int place_of(int row, int chunk) {
  return row * ROW_BYTES + 16 * (chunk ^ (IS_SPLIT ? row % 2 * 4 : row % 8));
}

// The rows of the patch matrix that one thread copies.
struct Patches {
  int starts[OWN_ROWS], ys[OWN_ROWS], xs[OWN_ROWS];

  static int row_of(int i) { return threadIdx.x / CHUNKS + i * (THREADS / CHUNKS); }

  explicit Patches(int first) {
    EACH(i, OWN_ROWS) {
      const unsigned row = first + row_of(i), image = row / (OUT_WIDTH * OUT_HEIGHT);
      const int y = int(row / OUT_WIDTH % OUT_HEIGHT) * STRIDE_Y - PAD_Y;
      xs[i] = int(row % OUT_WIDTH) * STRIDE_X - PAD_X;
      ys[i] = row >= ROWS ? HEIGHT : IS_POINTWISE ? 0 : y;
      starts[i] = (IS_POINTWISE ? row : (image * HEIGHT + y) * WIDTH + xs[i]) * CHANNELS;
    }
  }

  void copy(char* stage, const Data* input, int step) const {
    const int chunk = threadIdx.x % CHUNKS;
    const unsigned depth = step * STEP + chunk * (STEP / CHUNKS);
    const unsigned tap = TAPS_Y * TAPS_X == 1 ? 0 : CHANNELS % STEP ? depth / CHANNELS : step / ceil_div(CHANNELS, STEP);
    const int dy = tap / TAPS_X * DILATION_Y, dx = tap % TAPS_X * DILATION_X;
    const int offset = (dy * WIDTH + dx - tap) * CHANNELS + depth;
    EACH(i, OWN_ROWS) {
      const bool is_real = (DEPTH % STEP == 0 || depth < DEPTH) && unsigned(ys[i] + dy) < HEIGHT &&
                           (IS_POINTWISE || unsigned(xs[i] + dx) < WIDTH);
      copy_async<(!IS_POINTWISE && CHANNELS < STEP)>(
          stage + place_of(row_of(i), chunk), input + (is_real ? starts[i] + offset : 0), is_real);
    }
  }
};

inline void copy_weights(char* stage, const char* weights, int step) {
  EACH(i, ceil_div(WEIGHT_BYTES, 16 * THREADS)) {
    const int offset = 16 * (i * THREADS + threadIdx.x);
    if (WEIGHT_BYTES % (16 * THREADS) == 0 || offset < WEIGHT_BYTES)
      copy_async<false>(stage + DATA_BYTES + offset, weights + step * WEIGHT_BYTES + offset, true);
  }
}

template <class T>
inline void multiply(float (&sums)[TILE_COLUMNS / 2], const char* stage) {
  const Descriptor heads = describe(stage + DATA_BYTES);
  if constexpr (is_same<T, float>) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const Descriptor rests = describe(stage + DATA_BYTES + PLANE_BYTES);
    unsigned head[4][4], rest[4][4];
    EACH(k, 4) {
      EACH(below, 2) {  // The weights' depths are permuted, so that these four lie side by side.
        float x[4];
        const int place = place_of(row + 8 * below, 4 * k + threadIdx.x % 4);
        load<1, true>(x, reinterpret_cast<const float*>(stage + place));
        split(x[0], x[1], head[k][below], rest[k][below]);
        split(x[2], x[3], head[k][2 + below], rest[k][2 + below]);
      }
      begin_wgmma();
      wgmma(bfloat16{}, sums, rest[k], heads + 2 * k);
      wgmma(bfloat16{}, sums, head[k], rests + 2 * k);
      wgmma(bfloat16{}, sums, head[k], heads + 2 * k);
    }
  } else {
    const Descriptor data = describe(stage + threadIdx.x / 128 * 64 * ROW_BYTES);
    begin_wgmma();
    EACH(k, 4) wgmma(T{}, sums, data + 2 * k, heads + 2 * k);
  }
  commit_wgmma();
}

// One vector of a tile's results. The blocks of a cluster share them out.
struct Item {
  int place, row, column;
  bool is_real;

  Item(int number, int part, int first_row, int column_tile) {
    const unsigned item = (number * PARTS + part) * THREADS + threadIdx.x;
    const int own_row = item / (TILE_COLUMNS / VECTOR), own_column = item % (TILE_COLUMNS / VECTOR) * VECTOR;
    place = own_row * PITCH + own_column;
    row = first_row + own_row, column = column_tile % COLUMN_TILES * TILE_COLUMNS + own_column;
    is_real = item < ITEMS && row < ROWS && column < COLUMNS;
    row = column_tile / COLUMN_TILES * ROWS + least(row, ROWS - 1);
    column = least(column, COLUMNS - VECTOR);
  }
};

#if IS_CLUSTER
CLUSTER_KERNEL(THREADS, RESIDENT, PARTS) {
#else
KERNEL(THREADS, RESIDENT) {
#endif
  char* const stages = shared_memory();
  const int part = blockIdx.x % PARTS, column_tile = blockIdx.x / PARTS % (STACK * COLUMN_TILES);
  const int first_row = blockIdx.x / (PARTS * STACK * COLUMN_TILES) * TILE_ROWS;
  const char* weights = reinterpret_cast<const char*>(t.weights) +
                        (long long)(column_tile * PARTS + part) * STEPS * WEIGHT_BYTES;
  EACH(step, AHEAD) copy_weights(stages + step * STAGE_BYTES, weights, step);
  if (first_row == 0)
    for (int at = AHEAD * WEIGHT_BYTES + 128 * threadIdx.x; at < STEPS * WEIGHT_BYTES; at += 128 * THREADS)
      prefetch(weights + at);
  const Patches patches(first_row);
  await_inputs();
  EACH(step, AHEAD) {
    patches.copy(stages + step * STAGE_BYTES, t.input, part * STEPS + step);
    commit_copies();
  }
  Epilogue epilogues[BATCH];
  const auto fetch = [&](int first) {
    EACH(i, BATCH) {
      const Item item(first + i, part, first_row, column_tile);
      epilogues[i].fetch(t, item.row, item.column);
    }
  };
  if (FETCHES_EARLY) fetch(0);

  float sums[TILE_COLUMNS / 2];
  EACH(i, TILE_COLUMNS / 2) sums[i] = 0, pin(sums[i]);
  _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step) {
    await_copies<AHEAD - 1>();
    publish_to_wgmma();
    __syncthreads();
    multiply<Data>(sums, stages + step % STAGES * STAGE_BYTES);
    if (step + AHEAD < STEPS) {
      char* const stage = stages + (step + AHEAD) % STAGES * STAGE_BYTES;
      patches.copy(stage, t.input, part * STEPS + step + AHEAD);
      copy_weights(stage, weights, step + AHEAD);
    }
    commit_copies();
    await_wgmma<LAG>();
  }
  await_wgmma<0>();
  EACH(i, TILE_COLUMNS / 2) pin(sums[i]);
  __syncthreads();

  float* const tile = reinterpret_cast<float*>(stages);
  EACH(i, TILE_COLUMNS / 4) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8;
    const float pair[] = {sums[2 * i], sums[2 * i + 1]};
    store<1, true>(pair, tile + row * PITCH + i / 2 * 8 + threadIdx.x % 4 * 2);
  }
  if (!FETCHES_EARLY) fetch(0);
  if (PARTS > 1) sync_cluster(); else __syncthreads();
  _Pragma("unroll 1") for (int first = 0; first < OWN_ITEMS; first += BATCH) {
    if (first) fetch(first);
    EACH(i, BATCH) {
      const Item item(first + i, part, first_row, column_tile);
      if (!item.is_real) continue;
      float parts[PARTS][VECTOR];
      EACH(p, PARTS) load<1, true>(parts[p], (PARTS > 1 ? in_block(tile, p) : tile) + item.place);
      EACH(p, PARTS - 1) EACH(j, VECTOR) parts[0][j] += parts[p + 1][j];
      epilogues[i].apply(parts[0]);
      store_output(t, parts[0], item.row, item.column);
    }
  }
  if (PARTS > 1) sync_cluster();  // Its shared memory must outlive the others' reads.
}
