// Lengths and steps count packs.
KERNEL copy_rows(unsigned threads, const S* x, unsigned x_step, unsigned y_step, unsigned length, OUTPUT) {
  EACH_THREAD(i);
  const unsigned row = i / length, along = i % length;
  FINISH(row * y_step + along, load(x, row * x_step + along));
}

// Each row of x, of `length` packs, is repeated `tiles` times in y; or, `backward`, its repeats in x are summed.
KERNEL tile(unsigned threads, const S* x, unsigned tiles, unsigned length, int backward, OUTPUT) {
  EACH_THREAD(i);
  const unsigned row = i / length, first = (backward ? row * tiles : row / tiles) * length + i % length;
  Lanes lanes = load(x, first);
  for (unsigned repeat = 1; backward && repeat < tiles; ++repeat) {
    const Lanes more = load(x, first + repeat * length);
    EACH_LANE(v) lanes[v] += more[v];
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
