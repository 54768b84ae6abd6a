// Lengths and gaps count packs. x has rows of the output's `length`, and may be y. The bias has a value for each column.
KERNEL copy_rows(unsigned threads, const S* x, unsigned x_gap, const T* bias, OUTPUT) {
  EACH_THREAD(i);
  Lanes lanes = load(x, i + i / length * x_gap);
  if (bias) {
    const Lanes shift = load(bias, i % length);
    EACH_LANE(v) lanes[v] += shift[v];
  }
  FINISH(i, lanes);
}

// One of the copies that `copy_many` makes. The launcher's table has the same fields.
struct Copy {
  const S* x;
  T* y;
  unsigned first_thread, length, x_gap, y_gap;
  int adds, unused;
};

KERNEL copy_many(unsigned threads, const unsigned char* table, unsigned count) {
  EACH_THREAD(i);
  const Copy* copies = (const Copy*)table;
  unsigned low = 0, high = count;
  while (high - low > 1) {
    const unsigned middle = (low + high) / 2;
    if (copies[middle].first_thread <= i) low = middle; else high = middle;
  }
  const Copy c = copies[low];
  const unsigned at = i - c.first_thread;
  finish(c.y, c.adds ? c.y : nullptr, 0, nullptr, c.length, c.y_gap, c.y_gap, 0, at, load(c.x, at + at / c.length * c.x_gap));
}

// Each row of x, of `packs` packs, is repeated `tiles` times in y; or, `backward`, its repeats in x are summed.
KERNEL tile(unsigned threads, const S* x, unsigned tiles, unsigned packs, int backward, OUTPUT) {
  EACH_THREAD(i);
  const unsigned row = i / packs, first = (backward ? row * tiles : row / tiles) * packs + i % packs;
  Lanes lanes = load(x, first);
  for (unsigned repeat = 1; backward && repeat < tiles; ++repeat) {
    const Lanes more = load(x, first + repeat * packs);
    EACH_LANE(v) lanes[v] += more[v];
  }
  FINISH(i, lanes);
}

// y[i, j, k] is the sum over j's `taps` of a weight times x[i, a place, k], where k counts `packs` packs.
KERNEL interpolate(unsigned threads, const S* x, const int* places, const float* weights, unsigned taps, unsigned inputs,
                   unsigned outputs, unsigned packs, OUTPUT) {
  EACH_THREAD(i);
  const unsigned j = i / packs % outputs, first = i / packs / outputs * inputs;
  Lanes lanes = splat(0.f);
  for (unsigned tap = j * taps; tap < (j + 1) * taps; ++tap) {
    const Lanes seen = load(x, (first + places[tap]) * packs + i % packs);
    EACH_LANE(v) lanes[v] += seen[v] * weights[tap];
  }
  FINISH(i, lanes);
}

// `axes` has (size, step in x) for each of y's axes, from the fastest. V is 1.
KERNEL permute(unsigned threads, const S* x, const int* axes, int count, OUTPUT) {
  EACH_THREAD(i);
  unsigned rest = i, from = 0;
  for (int axis = 0; axis < count; ++axis) {
    from += rest % axes[2 * axis] * axes[2 * axis + 1];
    rest /= axes[2 * axis];
  }
  FINISH(i, load(x, from));
}

// A thread for each pixel. Images are bytes in C order; views are (top, left, mirrored).
KERNEL prepare_images(unsigned threads, const unsigned char* images, const int* views, const float* mean,
                      int mean_channel, int mean_row, int mean_column, float scale, unsigned channels, unsigned height,
                      unsigned width, float* y) {
  EACH_THREAD(i);
  const unsigned sample = i / (height * width), row = i / width % height;
  const int* view = views + 3 * sample;
  const unsigned column = view[2] ? width - 1 - i % width : i % width;
  for (unsigned c = 0; c < channels; ++c) {
    float value = images[((sample * channels + c) * height + row) * width + column];
    if (mean) value -= mean[c * mean_channel + (view[0] + row) * mean_row + (view[1] + column) * mean_column];
    y[i * channels + c] = value * scale;
  }
}
