// Attention with an online softmax, so that no scores are stored. See attention.py.

constexpr int THREADS = 32 * WARPS;
constexpr int PLANES = is_same<Data, float> ? 2 : 1;
constexpr int QUERY_BLOCKS = ceil_div(QUERIES, 16 * SLABS * WARPS), KEY_BLOCKS = ceil_div(KEYS, BLOCK);
constexpr int ROWS = 2 * SLABS;  // queries of which a thread has a share

// Two neighbours as a register of each plane: themselves, or a float's heads and rests.
template <class T>
inline void to_planes(T low, T high, unsigned* first, int stride) {
  if constexpr (is_half<T>) *first = low.bits | unsigned(high.bits) << 16;
  else if constexpr (PLANES == 1) *first = pack(Element{}, low, high);
  else split(low, high, first[0], first[stride]);
}

using Factor = unsigned[PLANES][4];  // 16 x 16, in a warp's registers

// A block of keys or values in shared memory.
template <int SIZE>
struct Tile {
  static constexpr int PITCH = SIZE + 8, VECTORS = BLOCK * SIZE / 8, OWN = ceil_div(VECTORS, THREADS);
  Element at[PLANES][BLOCK][PITCH];

  static int key_of(int i) { return (i * THREADS + threadIdx.x) / (SIZE / 8) % BLOCK; }
  static int column_of(int i) { return (i * THREADS + threadIdx.x) % (SIZE / 8) * 8; }
  static bool has(int i) { return VECTORS % THREADS == 0 || i * THREADS + threadIdx.x < VECTORS; }

  // Halves travel on their own. Floats pass through registers, where they are split.
  template <class Source>
  void fill(Source source) {
    if constexpr (PLANES == 1) {
      EACH(i, OWN) if (has(i)) copy_async<false>(&at[0][key_of(i)][column_of(i)], source(key_of(i), column_of(i)), true);
    } else {
      Data x[OWN][8];
      EACH(i, OWN) load<1, true>(x[i], source(key_of(i), column_of(i)));
      EACH(i, OWN) if (has(i)) {
        Factor pairs;
        EACH(j, 4) to_planes(x[i][2 * j], x[i][2 * j + 1], &pairs[0][j], 4);
        EACH(p, PLANES) store<1, true>(pairs[p], reinterpret_cast<unsigned*>(&at[p][key_of(i)][column_of(i)]));
      }
    }
  }

  // Adds to the `number`th 16 columns of sums. Each lane names one row of this tile's factor.
  template <bool TRANSPOSED, int COUNT>
  void multiply(float (&sums)[SLABS][COUNT][4], int number, const Factor (&a)[SLABS], int key, int column) const {
    Factor b;
    EACH(p, PLANES) load_matrices<TRANSPOSED>(b[p], &at[p][key][column]);
    EACH(term, 2 * PLANES - 1) EACH(slab, SLABS) EACH(j, 2)
      mma(Element{}, sums[slab][2 * number + j], a[slab][term / 2], b[term % 2][2 * j], b[term % 2][2 * j + 1]);
  }
};

struct Stage {
  Tile<KEY_SIZE> keys;
  Tile<VALUE_SIZE> values;

  static Stage& of(int block) { return reinterpret_cast<Stage*>(shared_memory())[block % STAGES]; }

  static void fill(const Tensors& t, int head, int block) {
    const auto row_of = [&](int key) { return head * KEYS + (KEYS % BLOCK ? least(block * BLOCK + key, KEYS - 1) : block * BLOCK + key); };
    of(block).keys.fill([&](int key, int column) { return keys_at(t, row_of(key), column); });
    of(block).values.fill([&](int key, int column) { return values_at(t, row_of(key), column); });
  }
};

KERNEL(THREADS, RESIDENT) {
  const int head = blockIdx.x / QUERY_BLOCKS, lane = threadIdx.x % 32, pair = lane % 4 * 2;
  const int query = (blockIdx.x % QUERY_BLOCKS * WARPS + threadIdx.x / 32) * 16 * SLABS + lane / 4;
  const auto row_of = [&](int r) { return head * QUERIES + least(query + 8 * r, QUERIES - 1); };
  await_inputs();
  Data given[KEY_SIZE / 16][SLABS][4][2];
  EACH(k, KEY_SIZE / 16) EACH(slab, SLABS) EACH(i, 4)
    load<1, true>(given[k][slab][i], queries_at(t, row_of(2 * slab + i % 2), 16 * k + i / 2 * 8 + pair));
  EACH(block, STAGES) Stage::fill(t, head, block), commit_copies();
  Factor queries[KEY_SIZE / 16][SLABS];
  EACH(k, KEY_SIZE / 16) EACH(slab, SLABS) EACH(i, 4)
    to_planes(given[k][slab][i][0], given[k][slab][i][1], &queries[k][slab][0][i], 4);

  float sums[SLABS][VALUE_SIZE / 8][4] = {}, peaks[ROWS], totals[ROWS] = {};
  EACH(r, ROWS) peaks[r] = -INFINITE;
  _Pragma("unroll 1") for (int block = 0; block < KEY_BLOCKS; ++block) {
    const int first = block * BLOCK + pair;
    constexpr int SCORINGS = SCORING_DIFFERS_BY_QUERY ? ROWS : 1;
    Epilogue scoring[SCORINGS][BLOCK / 8][2 / VECTOR];
    EACH(r, SCORINGS) EACH(j, BLOCK / 8) EACH(i, 2 / VECTOR)
      scoring[r][j][i].fetch(t, row_of(r), KEYS % BLOCK ? least(first + 8 * j + i, KEYS - VECTOR) : first + 8 * j + i);
    await_copies<STAGES - 1>();
    __syncthreads();

    const Stage& stage = Stage::of(block);
    float scores[SLABS][BLOCK / 8][4] = {};
    EACH(k, KEY_SIZE / 16) EACH(j, BLOCK / 16)
      stage.keys.multiply<false>(scores, j, queries[k], 16 * j + lane % 8 + lane / 16 * 8, 16 * k + lane / 8 % 2 * 8);
    EACH(r, ROWS) {
      const auto score = [&](int j, int i) -> float& { return scores[r / 2][j][r % 2 * 2 + i]; };
      float peak = peaks[r];
      EACH(j, BLOCK / 8) EACH(i, 2 / VECTOR) {
        float x[VECTOR];
        EACH(e, VECTOR) x[e] = score(j, i + e);
        scoring[r % SCORINGS][j][i].apply(x);
        const bool is_real = KEYS % BLOCK == 0 || first + 8 * j + i < KEYS;
        EACH(e, VECTOR) peak = fmaxf(peak, score(j, i + e) = is_real ? x[e] : -INFINITE);
      }
      peak = across<4, false>(peak);
      const float shift = peak == -INFINITE ? 0.0f : peak, decay = quick_exp(peaks[r] - shift);
      peaks[r] = peak, totals[r] *= decay;
      if (KEY_BLOCKS > 1) EACH(j, VALUE_SIZE / 8) EACH(i, 2) sums[r / 2][j][r % 2 * 2 + i] *= decay;
      EACH(j, BLOCK / 8) EACH(i, 2) totals[r] += score(j, i) = quick_exp(score(j, i) - shift);
    }
    EACH(k, BLOCK / 16) {
      Factor weights[SLABS];
      EACH(slab, SLABS) EACH(i, 4) {
        const float* own = &scores[slab][2 * k + i / 2][i % 2 * 2];
        to_planes(own[0], own[1], &weights[slab][0][i], 4);
      }
      EACH(j, VALUE_SIZE / 16) stage.values.multiply<true>(sums, j, weights, 16 * k + lane % 16, 16 * j + lane / 16 * 8);
    }
    if (block + STAGES < KEY_BLOCKS) __syncthreads(), Stage::fill(t, head, block + STAGES);
    commit_copies();
  }

  EACH(r, ROWS) {
    const float total = across<4, true>(totals[r]), scale = ZEROES_NAN && total == 0 ? 0.0f : 1.0f / total;
    EACH(j, VALUE_SIZE / 16) {  // Neighbours swap pairs, so that a store fills whole sectors of halves too.
      const bool is_odd = lane % 2;
      float x[4];
      EACH(i, 2) {
        const float left = sums[r / 2][2 * j][r % 2 * 2 + i] * scale, right = sums[r / 2][2 * j + 1][r % 2 * 2 + i] * scale;
        const float other = shuffle(is_odd ? left : right, 1);
        x[i] = is_odd ? other : left, x[2 + i] = is_odd ? right : other;
      }
      if (query + 8 * r < QUERIES) store_output(t, x, row_of(r), 16 * j + 8 * is_odd + lane % 4 / 2 * 4);
    }
  }
}
