// A convolution or a product as one implicit GEMM on Hopper's tensor cores. See product.py.
#include "stages.cuh"

constexpr bool IS_SPLIT = is_same<Data, float>;
constexpr int SLABS = TILE_ROWS / GROUPS / 64;  // of 64 rows, for each warpgroup
using Sums = float[SLABS][TILE_COLUMNS / 2];

// The weights' columns are permuted, so that a thread's sums form runs of 16 bytes of a row.
constexpr int RUN = 16 / sizeof(Data), BATCH = 2 * SLABS;  // a batch: its runs of the same columns
constexpr int RUNS = BATCH * TILE_COLUMNS / (4 * RUN);
constexpr int OWN_RUNS = ceil_div(RUNS, PARTS);

inline int lane() { return threadIdx.x % 32; }
inline int own_warp() { return (threadIdx.x / 32 - 4) % WARPS; }
inline int row_of(int warp, int run) { return (warp / 4 * SLABS + run % BATCH / 2) * 64 + warp % 4 * 16 + run % 2 * 8 + lane() / 4; }

// Rows of 128 bytes in groups of eight, swizzled.
inline Descriptor describe(const char* tile) {
  return (shared_address(tile) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

template <class T>
inline void multiply(Sums& sums, const Stage& stage) {
  const Descriptor weights = describe(stage.weights());
  if constexpr (is_same<T, float>) {
    EACH(slab, SLABS) {
      unsigned heads[2][4], rests[2][4];
      EACH(k, 2) EACH(below, 2) {  // The weights' depths are permuted to match.
        float x[4];
        const int place = place_of(row_of(own_warp(), 2 * slab + below), lane() % 4 * 2 + k);
        load<1, true>(x, reinterpret_cast<const float*>(stage.data() + place));
        EACH(i, 2) split(x[2 * i], x[2 * i + 1], heads[k][2 * i + below], rests[k][2 * i + below]);
      }
      EACH(i, 8) pin(heads[i / 4][i % 4]), pin(rests[i / 4][i % 4]);
      begin_wgmma();
      EACH(k, 2) {
        wgmma(bfloat16{}, sums[slab], rests[k], weights + 2 * k);
        wgmma(bfloat16{}, sums[slab], heads[k], weights + 2 * k + 4);
        wgmma(bfloat16{}, sums[slab], heads[k], weights + 2 * k);
      }
    }
  } else {
    if (COPIER == GATHER) publish_to_wgmma();
    const Descriptor data = describe(stage.data() + own_warp() / 4 * SLABS * 64 * 128);
    begin_wgmma();
    EACH(k, 4) EACH(slab, SLABS) wgmma(T{}, sums[slab], data + 2 * k + slab * 64 * 8, weights + 2 * k);
  }
  commit_wgmma();
}

inline void release(Barrier* empty) {
  if (lane() < 1) arrive(empty);
}

// Teams take turns, so that one multiplies while the others finish their tiles.
inline void accumulate(Sums& sums, int turn) {
  EACH(slab, SLABS) EACH(i, TILE_COLUMNS / 2) sums[slab][i] = 0, pin(sums[slab][i]);
  if (TEAMS > 1 && turn) await_phase(barriers().turns + turn % TEAMS, (turn - 1) / TEAMS % 2);
  Stage stage(turn * STEPS);
  Barrier* last = nullptr;
  _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step, stage.advance()) {
    await_phase(stage.full(), stage.parity);
    multiply<Data>(sums, stage);
    if (TEAMS > 1 && step == STEPS - 1 && lane() == 0) arrive(barriers().turns + (turn + 1) % TEAMS);
    await_wgmma<!IS_SPLIT>();  // A product that runs reads the registers of split floats.
    if (IS_SPLIT || step) release(IS_SPLIT ? stage.empty() : last);
    last = stage.empty();
  }
  await_wgmma<0>();
  if (!IS_SPLIT) release(last);
  EACH(slab, SLABS) EACH(i, TILE_COLUMNS / 2) pin(sums[slab][i]);
}

inline void take(float (&x)[RUN], const Sums& sums, int run) {
  EACH(i, RUN) x[i] = sums[run % BATCH / 2][run / BATCH * 2 * RUN + i / 2 * 4 + run % 2 * 2 + i % 2];
}

// Blocks that share a tile's depth share out its warps' runs, and send each to its owner.
inline float* in_inbox(int slot, int sender, int quarter) {
  return reinterpret_cast<float*>(shared_memory() + STAGES * STAGE_BYTES) + ((slot * PARTS + sender) * RUN / 4 + quarter) * 128 + 4 * lane();
}

inline void exchange(const Sums& sums) {
  EACH(run, RUNS) {
    const unsigned unit = run * WARPS + own_warp();
    float x[RUN];
    take(x, sums, run);
    EACH(i, RUN / 4) copy_to_block(in_inbox(unit / PARTS, Tile::part(), i), x + 4 * i, &barriers().inbox, unit % PARTS);
  }
  if (threadIdx.x == 128) expect_bytes(&barriers().inbox, ceil_div(RUNS * WARPS - Tile::part(), PARTS) * PARTS * RUN * 128);
  await_phase(&barriers().inbox, 0);
}

// The `number`th run that a thread finishes.
struct Run {
  int slot, row, column;
  bool is_real;

  Run(const Tile& tile, int number) : slot(number * WARPS + own_warp()) {
    const unsigned unit = slot * PARTS + tile.part();
    const int run = PARTS > 1 ? unit / WARPS : number, warp = PARTS > 1 ? unit % WARPS : own_warp();
    row = tile.first_row() + row_of(warp, run);
    column = tile.panel() % COLUMN_TILES * TILE_COLUMNS + (run / BATCH * 4 + lane() % 4) * RUN;
    is_real = run < RUNS && (ROWS % TILE_ROWS == 0 || row < ROWS);
    if (ROWS % TILE_ROWS) row = least(row, ROWS - 1);
    row += tile.panel() / COLUMN_TILES * ROWS;
  }

  bool has(int i) const { return (COLUMNS % TILE_COLUMNS == 0 && RUNS % PARTS == 0) || column + i * VECTOR < COLUMNS; }

  void fetch(const Tensors& t, Epilogue (&epilogues)[RUN / VECTOR]) const {
    EACH(i, RUN / VECTOR) epilogues[i].fetch(t, row, has(i) ? column + i * VECTOR : 0);
  }

  void gather(float (&x)[RUN]) const {
    EACH(i, RUN) x[i] = 0;
    if (is_real) EACH(sender, PARTS) EACH(i, RUN / 4) {
      float part[4];
      load<1, true>(part, in_inbox(slot, sender, i));
      EACH(j, 4) x[4 * i + j] += part[j];
    }
  }

  void finish(const Tensors& t, const Epilogue (&epilogues)[RUN / VECTOR], const float (&x)[RUN]) const {
    EACH(i, RUN / VECTOR) {
      float y[VECTOR];
      EACH(j, VECTOR) y[j] = x[i * VECTOR + j];
      epilogues[i].apply(y);
      if (is_real && has(i)) store_output(t, y, row, column + i * VECTOR);
    }
  }
};

inline void compute_tile(const Tensors& t, int turn) {
  const Tile tile(turn);
  Epilogue epilogues[OWN_RUNS][RUN / VECTOR];
  const auto fetch = [&](int first, int count) {
    EACH(i, count) if (first + i < OWN_RUNS) Run(tile, first + i).fetch(t, epilogues[first + i]);
  };
  fetch(0, EARLY_BATCHES * BATCH);
  Sums sums;
  accumulate(sums, turn);
  if (PARTS > 1) exchange(sums);
  EACH(i, OWN_RUNS) {
    // Each finished batch frees the registers for the operands of two more.
    if (i % BATCH == 0) fetch(EARLY_BATCHES * BATCH + 2 * i - (i ? BATCH : 0), i ? 2 * BATCH : BATCH);
    const Run run(tile, i);
    float x[RUN];
    PARTS > 1 ? run.gather(x) : take(x, sums, i);
    run.finish(t, epilogues[i], x);
  }
}

MAPPED_KERNEL(128 * (1 + GROUPS * TEAMS), RESIDENT) {
  if (threadIdx.x == 0) barriers().start();
  PARTS > 1 ? sync_cluster() : __syncthreads();
  const int group = same_in_warp(threadIdx.x / 128);
  if (group == 0) {
    if constexpr (COPIER_REGISTERS) give_registers<COPIER_REGISTERS>();
    if constexpr (COPIER == GATHER) fill_stages<Gathered>(t, &map);
    else if (threadIdx.x == 0) fill_stages<Mapped>(t, &map);
    else await_inputs();
  } else {
    if constexpr (COPIER_REGISTERS) take_registers<REGISTERS>();
    await_inputs();
    if (IS_PERSISTENT) _Pragma("unroll 1") for (int turn = (group - 1) / GROUPS; Tile(turn).exists(); turn += TEAMS) compute_tile(t, turn);
    else compute_tile(t, 0);
  }
}
