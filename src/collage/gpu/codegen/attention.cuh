// Attention with an online softmax, so that no scores are stored. See attention.py.

constexpr int THREADS = 32 * WARPS;  // A warp has 16 queries.
constexpr int PLANES = is_same<Data, float> ? 2 : 1;
constexpr int QUERY_BLOCKS = ceil_div(QUERIES, 16 * WARPS);

// Two neighbours as a register of each plane: themselves, or a float's heads and rests.
template <class T>
inline void to_planes(T low, T high, unsigned* first, int stride) {
  if constexpr (is_half<T>) *first = low.bits | unsigned(high.bits) << 16;
  else if constexpr (PLANES == 1) *first = pack(Element{}, low, high);
  else split(low, high, first[0], first[stride]);
}

// A block of keys or values in shared memory.
template <int SIZE>
struct Tile {
  static constexpr int PITCH = SIZE + 8, VECTORS = BLOCK * SIZE / 8;
  static constexpr int OWN = ceil_div(VECTORS, THREADS);
  Element at[PLANES][BLOCK][PITCH];

  static int key_of(int i) { return (i * THREADS + threadIdx.x) / (SIZE / 8); }
  static int column_of(int i) { return (i * THREADS + threadIdx.x) % (SIZE / 8) * 8; }

  void put(int i, const Data (&x)[8]) {
    unsigned pairs[PLANES][4];
    EACH(j, 4) to_planes(x[2 * j], x[2 * j + 1], &pairs[0][j], 4);
    if (key_of(i) < BLOCK)
      EACH(p, PLANES) store<1, true>(pairs[p], reinterpret_cast<unsigned*>(&at[p][key_of(i)][column_of(i)]));
  }

  // Adds to 16 columns of sums. Each lane names one row of the 16 x 16 factor.
  template <bool TRANSPOSED>
  void multiply(float (*sums)[4], const unsigned (&a)[PLANES][4], int key, int column) const {
    unsigned b[PLANES][4];
    EACH(p, PLANES) load_matrices<TRANSPOSED>(b[p], &at[p][key][column]);
    EACH(term, 2 * PLANES - 1) EACH(j, 2)
      mma(Element{}, sums[j], a[term / 2], b[term % 2][2 * j], b[term % 2][2 * j + 1]);
  }
};

KERNEL(THREADS, 1) {
  auto& keys = *reinterpret_cast<Tile<KEY_SIZE>*>(shared_memory());
  auto& values = *reinterpret_cast<Tile<VALUE_SIZE>*>(shared_memory() + sizeof(keys));
  const int head = blockIdx.x / QUERY_BLOCKS, lane = threadIdx.x % 32, pair = lane % 4 * 2;
  const int query = (blockIdx.x % QUERY_BLOCKS * WARPS + threadIdx.x / 32) * 16 + lane / 4;
  const int rows[] = {head * QUERIES + least(query, QUERIES - 1), head * QUERIES + least(query + 8, QUERIES - 1)};
  await_inputs();
  unsigned queries[KEY_SIZE / 16][PLANES][4];
  EACH(k, KEY_SIZE / 16) EACH(i, 4) {
    Data x[2];
    load_queries(t, x, rows[i % 2], 16 * k + i / 2 * 8 + pair);
    to_planes(x[0], x[1], &queries[k][0][i], 4);
  }
  float sums[VALUE_SIZE / 8][4] = {}, peaks[] = {-INFINITE, -INFINITE}, totals[2] = {};
  _Pragma("unroll 1") for (int first = 0; first < KEYS; first += BLOCK) {
    Data new_keys[Tile<KEY_SIZE>::OWN][8], new_values[Tile<VALUE_SIZE>::OWN][8];
    const auto row_of = [&](int key) { return head * KEYS + least(first + key, KEYS - 1); };
    EACH(i, Tile<KEY_SIZE>::OWN) load_keys(t, new_keys[i], row_of(keys.key_of(i)), keys.column_of(i));
    EACH(i, Tile<VALUE_SIZE>::OWN) load_values(t, new_values[i], row_of(values.key_of(i)), values.column_of(i));
    if (first) __syncthreads();
    EACH(i, Tile<KEY_SIZE>::OWN) keys.put(i, new_keys[i]);
    EACH(i, Tile<VALUE_SIZE>::OWN) values.put(i, new_values[i]);
    Epilogue scoring[BLOCK / 8][2][2 / VECTOR];
    EACH(j, BLOCK / 8) EACH(r, 2) EACH(i, 2 / VECTOR)
      scoring[j][r][i].fetch(t, rows[r], least(first + 8 * j + pair + i, KEYS - VECTOR));
    __syncthreads();

    float scores[BLOCK / 8][4] = {};
    EACH(k, KEY_SIZE / 16) EACH(j, BLOCK / 16)
      keys.multiply<false>(scores + 2 * j, queries[k], 16 * j + lane % 8 + lane / 16 * 8, 16 * k + lane / 8 % 2 * 8);
    EACH(r, 2) {
      float peak = peaks[r];
      EACH(j, BLOCK / 8) EACH(i, 2 / VECTOR) {
        float x[VECTOR];
        EACH(e, VECTOR) x[e] = scores[j][2 * r + i + e];
        scoring[j][r][i].apply(x);
        const bool is_real = KEYS % BLOCK == 0 || first + 8 * j + pair + i < KEYS;
        EACH(e, VECTOR) peak = fmaxf(peak, scores[j][2 * r + i + e] = is_real ? x[e] : -INFINITE);
      }
      peak = across<4, false>(peak);
      const float shift = peak == -INFINITE ? 0.0f : peak, decay = __expf(peaks[r] - shift);
      peaks[r] = peak, totals[r] *= decay;
      EACH(j, VALUE_SIZE / 8) EACH(i, 2) sums[j][2 * r + i] *= decay;
      EACH(j, BLOCK / 8) EACH(i, 2) totals[r] += scores[j][2 * r + i] = __expf(scores[j][2 * r + i] - shift);
    }
    EACH(k, BLOCK / 16) {
      unsigned weights[PLANES][4];
      EACH(i, 4) to_planes(scores[2 * k + i / 2][i % 2 * 2], scores[2 * k + i / 2][i % 2 * 2 + 1], &weights[0][i], 4);
      EACH(j, VALUE_SIZE / 16) values.multiply<true>(sums + 2 * j, weights, 16 * k + lane % 16, 16 * j + lane / 16 * 8);
    }
  }
  EACH(r, 2) {
    const float total = across<4, true>(totals[r]), scale = ZEROES_NAN && total == 0 ? 0.0f : 1.0f / total;
    if (query + 8 * r < QUERIES) EACH(j, VALUE_SIZE / 8) {
      const float x[] = {sums[j][2 * r] * scale, sums[j][2 * r + 1] * scale};
      store_output(t, x, rows[r], 8 * j + pair);
    }
  }
}
