// Put in front of every kernel file. The launcher defines:
//   T      the stored type of the data: float or bfloat16. Arithmetic is in float.
//   S      a second stored type, such as that of a conversion's source.
//   V      how many neighbouring values, a pack, a thread moves at once.
//   BLOCK  the threads in a block.
// A KERNEL runs one thread for each of `threads` items. In a BLOCK_KERNEL a block's threads work together. Nothing
// uses atomics or shuffles, so results repeat bit for bit, and the tests can run the same source on a CPU. Data is
// channels-last.

#define KERNEL extern "C" __global__ void
#define BLOCK_KERNEL KERNEL
#define INLINE __device__ __forceinline__
#define EACH_THREAD(i)                                      \
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x; \
  if (i >= threads) return
#define UNROLLED _Pragma("unroll")
#define EACH_LANE(v) UNROLLED for (int v = 0; v < V; ++v)

struct bfloat16 {
  unsigned short bits;
};

INLINE float widen(float x) { return x; }
INLINE float widen(unsigned char x) { return x; }
INLINE float widen(int x) { return x; }
INLINE float widen(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }

INLINE void narrow(float x, float& stored) { stored = x; }
INLINE void narrow(float x, unsigned char& stored) { stored = (unsigned char)x; }
INLINE void narrow(float x, int& stored) { stored = (int)x; }
INLINE void narrow(float x, bfloat16& stored) {  // to the nearest, and in a tie to the even one
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored.bits) : "f"(x));
#else
  const unsigned bits = __float_as_uint(x);
  stored.bits = x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

INLINE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

struct Lanes {
  float values[V];
  INLINE float& operator[](int v) { return values[v]; }
  INLINE float operator[](int v) const { return values[v]; }
};

template <typename Stored>
struct alignas(sizeof(Stored) * V < 16 ? sizeof(Stored) * V : 16) Pack {
  Stored values[V];
};

INLINE Lanes splat(float x) {
  Lanes lanes;
  EACH_LANE(v) lanes[v] = x;
  return lanes;
}

// `at` counts packs. A thread waits for a load only when it uses the values, so kernels `fetch` several packs first.
template <typename Stored>
INLINE Pack<Stored> fetch(const Stored* array, unsigned at) {
  return array ? ((const Pack<Stored>*)array)[at] : Pack<Stored>();
}

template <typename Stored>
INLINE Lanes widen(const Pack<Stored>& pack) {
  Lanes lanes;
  EACH_LANE(v) lanes[v] = widen(pack.values[v]);
  return lanes;
}

template <typename Stored>
INLINE Lanes load(const Stored* array, unsigned at) {
  const Pack<Stored> pack = ((const Pack<Stored>*)array)[at];
  return widen(pack);
}

template <typename Stored>
INLINE Lanes load_or(const Stored* array, unsigned at, float absent) {
  return array ? load(array, at) : splat(absent);
}

template <typename Stored>
INLINE void store(Stored* array, unsigned at, const Lanes& lanes) {
  Pack<Stored> pack;
  EACH_LANE(v) narrow(lanes[v], pack.values[v]);
  ((Pack<Stored>*)array)[at] = pack;
}

// A result and its epilogue, as parameters. Each array may be some of the channels of a wider one: its rows then have
// `length` packs, with a gap after each. FINISH takes a pack's place as if there were no gaps, and gives its values.
#define OUTPUT \
  T *y, const T *addend, int relu, const T *gate, unsigned length, unsigned y_gap, unsigned addend_gap, unsigned gate_gap
#define FINISH(at, lanes) finish(y, addend, relu, gate, length, y_gap, addend_gap, gate_gap, at, lanes)

INLINE Lanes finish(OUTPUT, unsigned at, Lanes lanes) {
  const unsigned row = y_gap | addend_gap | gate_gap ? at / length : 0;
  const Pack<T> more = fetch(addend, at + row * addend_gap), signs = fetch(gate, at + row * gate_gap);
  EACH_LANE(v) {
    if (addend) lanes[v] += widen(more.values[v]);
    if (relu && lanes[v] < 0.f) lanes[v] = 0.f;
    if (gate && !(widen(signs.values[v]) > 0.f)) lanes[v] = 0.f;
  }
  store(y, at + row * y_gap, lanes);
  return lanes;
}

// Combines, by +, the items of the block's threads that lie `tile` apart, a power of two. The first `tile` threads get
// the results. All of the block's threads must call this, once.
template <typename Item>
INLINE Item combined(Item item, unsigned tile) {
  __shared__ Item items[BLOCK];
  for (unsigned half = BLOCK / 2; half >= tile; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) items[threadIdx.x] = item;
    __syncthreads();
    if (threadIdx.x < half) item = item + items[threadIdx.x + half];
  }
  return item;
}

// How blocks share the sums down the columns of some matrices, each of `rows` x `packs`. A block has `tile` columns of
// one matrix, and is one of `parts` that take turns at their rows.
#define TILED unsigned rows, unsigned packs, unsigned tile, unsigned parts

// A thread's share of that: `count` rows of one column, `step` apart. Rows are numbered through all the matrices.
struct Share {
  unsigned matrix, part, pack, first, step, count;
  bool leads;  // whether it gets its column's result from `combined`

  INLINE Share(TILED) {
    const unsigned tiles = (packs + tile - 1) / tile, height = BLOCK / tile;
    matrix = blockIdx.x / tiles / parts, part = blockIdx.x / tiles % parts;
    pack = blockIdx.x % tiles * tile + threadIdx.x % tile, step = parts * height;
    const unsigned row = part * height + threadIdx.x / tile;
    first = matrix * rows + row;
    count = pack < packs && row < rows ? (rows - row - 1) / step + 1 : 0;
    leads = pack < packs && threadIdx.x < tile;
  }
};

// The trips are counted first, so that the unrolled loop has no branch between its loads.
#define EACH_ROW(row, share) \
  _Pragma("unroll 4") for (unsigned n = 0, row = share.first; n < share.count; ++n, row += share.step)

// BatchNorm's decayed sums, as parameters; see UpdateMoments.
#define STORED float *means, float *variances, float *weight, float decay, float correction

INLINE void add_to_stored(STORED, unsigned c, float mean, float variance) {
  means[c] = means[c] * decay + mean;
  variances[c] = variances[c] * decay + variance * correction;
  if (c == 0) *weight = *weight * decay + 1.f;
}

// A label's class. Otherwise IGNORED, or WRONG if it is no class; see Labelled in plan/ops/objectives/scores.py.
enum { IGNORED = -1, WRONG = -2 };

INLINE int class_of(float label, float ignore_label, unsigned classes) {
  const float whole = rintf(label);
  if (!(fabsf(label - whole) <= 1e-3f)) return WRONG;
  return whole == ignore_label ? IGNORED : whole >= 0.f && whole < classes ? (int)whole : WRONG;
}

// The same for an index, of which none is ignored.
INLINE int index_of(float index, unsigned count) { return class_of(index, __uint_as_float(0x7FC00000u), count); }

// As randomness.draw.
INLINE unsigned draw(unsigned key, unsigned counter) {
  unsigned bits = key + counter * 0x9E3779B9u;
  bits = (bits ^ bits >> 16) * 0x7FEB352Du;
  bits = (bits ^ bits >> 15) * 0x846CA68Bu;
  return bits ^ bits >> 16;
}
