// VARIANT is 1 for the maximum and 0 for the average. `shares` has one over each window's area; `winners` has the tap
// that held each maximum.

#define WINDOWS                                                                                               \
  int height, int width, int rows, int columns, int kernel_h, int kernel_w, int stride_h, int stride_w, int pad_h, \
      int pad_w

// The sum of some taps, or their maximum and the first that holds it. A NaN counts as largest.
struct Pooled {
  Lanes result, winner;

  INLINE static Pooled nothing() { return {splat(VARIANT ? __uint_as_float(0xFF800000u) : 0.f), splat(1e9f)}; }

  INLINE Pooled operator+(Pooled other) const {
    EACH_LANE(v) {
      const float a = result[v], b = other.result[v];
      const bool tied = a == b || (a != a && b != b);
      if (!VARIANT) {
        other.result[v] += a;
      } else if (tied ? winner[v] < other.winner[v] : a > b || a != a) {
        other.result[v] = a, other.winner[v] = winner[v];
      }
    }
    return other;
  }
};

// A thread has one pack of one pixel of the result.
KERNEL pool(unsigned threads, const T* x, const float* shares, S* winners, unsigned packs, WINDOWS, OUTPUT) {
  EACH_THREAD(i);
  const unsigned pack = i % packs, pixel = i / packs;
  const int column = pixel % columns, row = pixel / columns % rows, image = pixel / columns / rows;
  const int top = row * stride_h - pad_h, left = column * stride_w - pad_w;
  Lanes result = Pooled::nothing().result, winner = splat(max(-top, 0) * kernel_w + max(-left, 0));
  for (int h = max(top, 0); h < min(top + kernel_h, height); ++h) {
    for (int w = max(left, 0); w < min(left + kernel_w, width); ++w) {
      const Lanes seen = load(x, ((image * height + h) * width + w) * packs + pack);
      const float tap = (h - top) * kernel_w + w - left;
      EACH_LANE(v) {
        if (!VARIANT) {
          result[v] += seen[v];
        } else if (!(seen[v] <= result[v]) && result[v] == result[v]) {
          result[v] = seen[v], winner[v] = tap;
        }
      }
    }
  }
  if (!VARIANT) {
    EACH_LANE(v) result[v] *= shares[row * columns + column];
  }
  if (winners) store(winners, i, winner);
  FINISH(i, result);
}

// For large windows: a block has `tile` packs of one pixel of the result, and its threads take turns at the taps.
BLOCK_KERNEL pool_large(unsigned threads, const T* x, const float* shares, S* winners, unsigned packs, WINDOWS,
                        unsigned tile, OUTPUT) {
  const Share share(kernel_h * kernel_w, packs, tile, 1);
  const unsigned pixel = share.matrix;
  const int column = pixel % columns, row = pixel / columns % rows, image = pixel / columns / rows;
  Pooled own = Pooled::nothing();
  _Pragma("unroll 4") for (unsigned n = 0; n < share.count; ++n) {
    const int tap = threadIdx.x / tile + n * share.step;
    const int h = row * stride_h - pad_h + tap / kernel_w, w = column * stride_w - pad_w + tap % kernel_w;
    if (h < 0 || h >= height || w < 0 || w >= width) continue;
    own = own + Pooled{load(x, ((image * height + h) * width + w) * packs + share.pack), splat(tap)};
  }
  own = combined(own, tile);
  if (!share.leads) return;
  if (!VARIANT) {
    EACH_LANE(v) own.result[v] *= shares[row * columns + column];
  }
  if (winners) store(winners, pixel * packs + share.pack, own.winner);
  FINISH(pixel * packs + share.pack, own.result);
}

// The first window along an axis that reaches a place, which is counted with the padding.
INLINE int first_window(int place, int kernel, int stride) { return place < kernel ? 0 : (place - kernel) / stride + 1; }

KERNEL pool_gradient(unsigned threads, const T* x, const float* shares, const S* winners, unsigned packs,
                     WINDOWS, OUTPUT) {
  EACH_THREAD(i);
  const unsigned pack = i % packs, pixel = i / packs;
  const int w = pixel % width + pad_w, h = pixel / width % height + pad_h, image = pixel / width / height;
  const int last_row = min(h / stride_h, rows - 1), last_column = min(w / stride_w, columns - 1);
  const int first_column = first_window(w, kernel_w, stride_w);
  Lanes result = splat(0.f);
  for (int row = first_window(h, kernel_h, stride_h); row <= last_row; ++row) {
    for (int column = first_column; column <= last_column; ++column) {
      const unsigned at = ((image * rows + row) * columns + column) * packs + pack;
      const Lanes dy = load(x, at);
      if (VARIANT) {
        const Lanes winner = load(winners, at);
        const float tap = (h - row * stride_h) * kernel_w + w - column * stride_w;
        EACH_LANE(v) result[v] += winner[v] == tap ? dy[v] : 0.f;
      } else {
        EACH_LANE(v) result[v] += dy[v] * shares[row * columns + column];
      }
    }
  }
  FINISH(i, result);
}
