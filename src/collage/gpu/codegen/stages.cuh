// The ring of stages in shared memory, and the warpgroup that fills it. See product.py.

constexpr int STEP = 128 / sizeof(Data);  // depths of a stage
constexpr int ROWS = IMAGES * OUT_HEIGHT * OUT_WIDTH, DEPTH = TAPS_Y * TAPS_X * CHANNELS;
constexpr int STEPS = ceil_div(DEPTH, STEP) / PARTS;
constexpr int DATA_BYTES = TILE_ROWS * 128, WEIGHT_BYTES = TILE_COLUMNS * 128;
constexpr int STAGE_BYTES = DATA_BYTES + WEIGHT_BYTES;
constexpr int WARPS = 4 * GROUPS;  // of a team
constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS);
constexpr int TILES = ceil_div(ROWS, TILE_ROWS) * STACK * COLUMN_TILES;  // of all clusters

// The one that a block takes in its `turn`.
struct Tile {
  unsigned number;

  explicit Tile(int turn) : number(blockIdx.x / PARTS + turn * (gridDim.x / PARTS)) {}
  bool exists() const { return number < TILES; }
  int first_row() const { return number / (STACK * COLUMN_TILES) * TILE_ROWS; }
  int panel() const { return number % (STACK * COLUMN_TILES); }
  static int part() { return blockIdx.x % PARTS; }
};

struct Barriers {
  Barrier full[STAGES], empty[STAGES], turns[TEAMS], inbox;

  void start() {
    EACH(i, STAGES) start_barrier(full + i, 1 + 128 * (COPIER == GATHER)), start_barrier(empty + i, WARPS);
    EACH(i, TEAMS) start_barrier(turns + i, WARPS);
    start_barrier(&inbox, 1);
    publish_barriers();
  }
};

inline Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_memory() + BARRIERS_AT); }

// The stage that a block's `count`th step uses.
struct Stage {
  unsigned index, parity;

  explicit Stage(unsigned count) : index(count % STAGES), parity(count / STAGES % 2) {}
  void advance() { if (++index == STAGES) index = 0, parity ^= 1; }
  char* data() const { return shared_memory() + index * STAGE_BYTES; }
  char* weights() const { return data() + DATA_BYTES; }
  Barrier* full() const { return barriers().full + index; }
  Barrier* empty() const { return barriers().empty + index; }
};

// Rows are 128 bytes, and swizzled as wgmma and the tensor maps have it.
inline int place_of(int row, int chunk) { return row * 128 + 16 * (chunk ^ row % 8); }

// Where a row of the patch matrix starts in the input.
struct Corner {
  int image, y, x;

  Corner() = default;
  explicit Corner(unsigned row)
      : image(row / (OUT_WIDTH * OUT_HEIGHT)),
        y(int(row / OUT_WIDTH % OUT_HEIGHT) * STRIDE_Y - PAD_Y), x(int(row % OUT_WIDTH) * STRIDE_X - PAD_X) {}
};

// Copies the patch matrix through a tensor map. One thread does.
struct Mapped {
  int first_row;
  Corner corner;

  explicit Mapped(int first_row) : first_row(first_row), corner(first_row) {}

  void copy(const Stage& stage, const Data*, const TensorMap* map, unsigned step) const {
    constexpr int STEPS_OF_A_TAP = ceil_div(CHANNELS, STEP);
    const unsigned tap = step / STEPS_OF_A_TAP;
    if (COPIER == MATRIX) copy_tile(stage.data(), map, step * STEP, first_row, stage.full());
    else copy_patches(stage.data(), map, step % STEPS_OF_A_TAP * STEP, corner.x, corner.y, corner.image,
                      tap % TAPS_X * DILATION_X, tap / TAPS_X * DILATION_Y, stage.full());
  }
};

// Copies it 16 bytes at a time, so that a step may span several taps. A whole warpgroup does.
struct Gathered {
  static constexpr int OWN_ROWS = TILE_ROWS / 16;
  int starts[OWN_ROWS], ys[OWN_ROWS], xs[OWN_ROWS];

  explicit Gathered(int first_row) {
    EACH(i, OWN_ROWS) {
      const Corner corner(first_row + threadIdx.x / 8 + 16 * i);
      starts[i] = ((corner.image * HEIGHT + corner.y) * WIDTH + corner.x) * CHANNELS;
      ys[i] = corner.image < IMAGES ? corner.y : HEIGHT, xs[i] = corner.x;
    }
  }

  void copy(const Stage& stage, const Data* input, const TensorMap*, unsigned step) const {
    const unsigned chunk = threadIdx.x % 8, depth = step * STEP + chunk * (STEP / 8), tap = depth / CHANNELS;
    const int dy = tap / TAPS_X * DILATION_Y, dx = tap % TAPS_X * DILATION_X;
    const int offset = (dy * WIDTH + dx - tap) * CHANNELS + depth;
    char* const to = stage.data() + place_of(threadIdx.x / 8, chunk);
    EACH(i, OWN_ROWS) {
      const bool is_real = depth < DEPTH && unsigned(ys[i] + dy) < HEIGHT && unsigned(xs[i] + dx) < WIDTH;
      copy_async<(TAPS_Y * TAPS_X > 1)>(to + 16 * 128 * i, input + (is_real ? starts[i] + offset : 0), is_real);
    }
    arrive_after_copies(stage.full());
  }
};

inline const char* weights_of(const Tensors& t, const Tile& tile, int step) {
  return reinterpret_cast<const char*>(t.weights) + (long long)((tile.panel() * PARTS + tile.part()) * STEPS + step) * WEIGHT_BYTES;
}

inline void copy_weights(const Stage& stage, const char* weights) {
  expect_bytes(stage.full(), COPIER == GATHER ? WEIGHT_BYTES : STAGE_BYTES);
  copy_bulk(stage.weights(), weights, WEIGHT_BYTES, stage.full());
}

template <class Patches>
inline void fill_stages(const Tensors& t, const TensorMap* map) {
  constexpr int EARLY = least(STAGES, STEPS);  // These weights travel while the last kernel runs.
  const bool is_leader = threadIdx.x == 0;
  Patches patches(Tile(0).first_row());
  if (is_leader) {
    if (COPIER != GATHER) prefetch_map(map);
    EACH(step, EARLY) copy_weights(Stage(step), weights_of(t, Tile(0), step));
    if (STEPS > EARLY && Tile(0).first_row() == 0) prefetch(weights_of(t, Tile(0), EARLY), (STEPS - EARLY) * WEIGHT_BYTES);
  }
  await_inputs();
  Stage stage(0);
  _Pragma("unroll 1") for (int turn = 0; Tile(turn).exists(); patches = Patches(Tile(++turn).first_row())) {
    const char* const weights = weights_of(t, Tile(turn), 0);
    _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step, stage.advance()) {
      const bool is_early = turn == 0 && step < EARLY;
      if (!is_early) await_phase(stage.empty(), stage.parity ^ 1);
      patches.copy(stage, t.input, map, Tile::part() * STEPS + step);
      if (is_leader && !is_early) copy_weights(stage, weights + step * WEIGHT_BYTES);
    }
  }
  if (COPIER == GATHER) await_copies();
}
