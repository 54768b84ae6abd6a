// VARIANT is 1 for the maximum and 0 for the average. A thread has one pack of one pixel of the result.
// `shares` has one over each window's area; `winners` has the tap that held each maximum.

#define WINDOWS                                                                                               \
  int height, int width, int rows, int columns, int kernel_h, int kernel_w, int stride_h, int stride_w, int pad_h, \
      int pad_w

KERNEL pool(unsigned threads, const T* x, const float* shares, unsigned char* winners, unsigned packs, WINDOWS, OUTPUT) {
  EACH_THREAD(i);
  const unsigned pack = i % packs, pixel = i / packs;
  const int column = pixel % columns, row = pixel / columns % rows, image = pixel / columns / rows;
  const int top = row * stride_h - pad_h, left = column * stride_w - pad_w;
  Lanes result = splat(VARIANT ? __uint_as_float(0xFF800000u) : 0.f);
  Lanes winner = splat(max(-top, 0) * kernel_w + max(-left, 0));
  for (int h = max(top, 0); h < min(top + kernel_h, height); ++h) {
    for (int w = max(left, 0); w < min(left + kernel_w, width); ++w) {
      const Lanes seen = load(x, ((image * height + h) * width + w) * packs + pack);
      const float tap = (h - top) * kernel_w + w - left;
      EACH_LANE(v) {
        if (!VARIANT) {
          result[v] += seen[v];
        } else if (seen[v] > result[v] || seen[v] != seen[v]) {
          result[v] = seen[v];
          winner[v] = tap;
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

// The first window along an axis that reaches a place, which is counted with the padding.
INLINE int first_window(int place, int kernel, int stride) { return place < kernel ? 0 : (place - kernel) / stride + 1; }

KERNEL pool_gradient(unsigned threads, const T* x, const float* shares, const unsigned char* winners, unsigned packs,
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
