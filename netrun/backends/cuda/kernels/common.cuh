// Put in front of every kernel file. The launcher defines:
//   T  the stored type of the data: float or bfloat16. Arithmetic is in float.
//   S  the stored type of a conversion's source.
//   V  how many neighbouring values a thread moves at once.
// Every kernel runs one thread for each of `threads` items. None uses shared memory, shuffles or atomics, so results
// repeat bit for bit, and the tests can run the same source on a CPU. Data is channels-last.

#define KERNEL extern "C" __global__ void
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
INLINE float widen(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }

INLINE void narrow(float x, float& stored) { stored = x; }
INLINE void narrow(float x, unsigned char& stored) { stored = (unsigned char)x; }
INLINE void narrow(float x, bfloat16& stored) {  // to the nearest, and in a tie to the even one
  const unsigned bits = __float_as_uint(x);
  stored.bits = x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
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

// `at` counts packs of V values.
template <typename Stored>
INLINE Lanes load(const Stored* array, unsigned at) {
  const Pack<Stored> pack = ((const Pack<Stored>*)array)[at];
  Lanes lanes;
  EACH_LANE(v) lanes[v] = widen(pack.values[v]);
  return lanes;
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

// A result and its epilogue, as parameters; the launcher knows this macro.
#define OUTPUT T *y, const T *addend, int relu, const T *gate
#define FINISH(at, lanes) finish(y, addend, relu, gate, at, lanes)

INLINE void finish(OUTPUT, unsigned at, Lanes lanes) {
  if (addend) {
    const Lanes more = load(addend, at);
    EACH_LANE(v) lanes[v] += more[v];
  }
  if (relu) {
    EACH_LANE(v) lanes[v] = lanes[v] < 0.f ? 0.f : lanes[v];
  }
  if (gate) {
    const Lanes sign = load(gate, at);
    EACH_LANE(v) lanes[v] = sign[v] > 0.f ? lanes[v] : 0.f;
  }
  store(y, at, lanes);
}
