// Pooling over the bins of regions, in float; see plan/ops/spatial/regions.py. V is 1, and a thread has one value of the result.
// VARIANT is 1 for the maximum. It is 0 for the mean, where x has a channel for each channel of the result and each bin.

#define REGIONS                                                                                                    \
  const int *row_bins, const int *column_bins, const float *images, int batch, int channels, int height, int width, \
      int regions, int rows, int columns

// `channels` is the result's. `winners` gets the pixel of the batch that first holds each maximum, or -1.
KERNEL pool_regions(unsigned threads, const float* x, REGIONS, int* winners, OUTPUT) {
  EACH_THREAD(i);
  const int column = i / channels % columns, row = i / channels / columns % rows, region = i / channels / columns / rows;
  const int top = row_bins[region * rows + row], bottom = row_bins[(regions + region) * rows + row];
  const int left = column_bins[region * columns + column], right = column_bins[(regions + region) * columns + column];
  const int image = index_of(images[region], batch), x_channels = VARIANT ? channels : channels * rows * columns;
  const int channel = VARIANT ? i % channels : (i % channels * rows + row) * columns + column;
  float result = 0.f;
  int winner = -1, count = 0;
  for (int h = top; image >= 0 && h < bottom; ++h) {
    for (int w = left; w < right; ++w, ++count) {
      const int pixel = (image * height + h) * width + w;
      const float seen = x[pixel * x_channels + channel];
      if (!VARIANT) {
        result += seen;
      } else if (!count || seen > result) {
        result = seen, winner = pixel;
      }
    }
  }
  if (winners) winners[i] = winner;
  FINISH(i, splat(VARIANT ? result : result / max(count, 1)));
}

// `channels` is dy's. A thread visits the bins that hold its pixel, in order.
KERNEL pool_regions_gradient(unsigned threads, const float* dy, REGIONS, const int* winners, OUTPUT) {
  EACH_THREAD(i);
  const int x_channels = VARIANT ? channels : channels * rows * columns, pixel = i / x_channels, own = i % x_channels;
  const int w = pixel % width, h = pixel / width % height, image = pixel / width / height;
  const int channel = VARIANT ? own : own / columns / rows;
  const int first_row = VARIANT ? 0 : own / columns % rows, last_row = VARIANT ? rows - 1 : first_row;
  const int first_column = VARIANT ? 0 : own % columns, last_column = VARIANT ? columns - 1 : first_column;
  float total = 0.f;
  for (int region = 0; region < regions; ++region) {
    if (index_of(images[region], batch) != image) continue;
    for (int row = first_row; row <= last_row; ++row) {
      const int top = row_bins[region * rows + row], bottom = row_bins[(regions + region) * rows + row];
      for (int column = first_column; h >= top && h < bottom && column <= last_column; ++column) {
        const int left = column_bins[region * columns + column], right = column_bins[(regions + region) * columns + column];
        const int at = ((region * rows + row) * columns + column) * channels + channel;
        if (w < left || w >= right) continue;
        total += VARIANT ? (winners[at] == pixel ? dy[at] : 0.f) : dy[at] / ((bottom - top) * (right - left));
      }
    }
  }
  FINISH(i, splat(total));
}
