// Picking a table's rows by index, and summing into them, in float. A row has `packs` packs.

KERNEL gather(unsigned threads, const float* table, const float* indices, unsigned rows, unsigned packs, OUTPUT) {
  EACH_THREAD(i);
  FINISH(i, load(table, max(index_of(indices[i / packs], rows), 0) * packs + i % packs));
}

// Sorts the picks by their rows, stably: each one's place is the number that come before it. A block has `tile` picks.
BLOCK_KERNEL sort_picks(unsigned threads, const float* indices, unsigned picks, unsigned rows, unsigned tile,
                        int* sorted_rows, unsigned* sorted_picks) {
  const unsigned pick = blockIdx.x * tile + threadIdx.x % tile;
  const int row = index_of(indices[min(pick, picks - 1)], rows);
  unsigned place = 0;
  for (unsigned other = threadIdx.x / tile; other < picks; other += BLOCK / tile) {
    const int its_row = index_of(indices[other], rows);
    place += its_row < row || (its_row == row && other < pick);
  }
  place = combined(place, tile);
  if (threadIdx.x < tile && pick < picks) sorted_rows[place] = row, sorted_picks[place] = pick;
}

// How many of the sorted values are below `limit`.
INLINE unsigned count_below(const int* sorted, unsigned size, int limit) {
  unsigned low = 0, high = size;
  while (low < high) {
    const unsigned middle = (low + high) / 2;
    if (sorted[middle] < limit) low = middle + 1; else high = middle;
  }
  return low;
}

// Each row of y sums the rows of x that picked it. With `for_centres`, a sum of n rows is divided by -(n + 1).
KERNEL scatter(unsigned threads, const float* x, const int* sorted_rows, const unsigned* sorted_picks, unsigned picks,
               unsigned packs, int for_centres, OUTPUT) {
  EACH_THREAD(i);
  const unsigned first = count_below(sorted_rows, picks, i / packs);
  const unsigned count = count_below(sorted_rows, picks, i / packs + 1) - first;
  Lanes total = splat(0.f);
  _Pragma("unroll 4") for (unsigned n = 0; n < count; ++n) {
    const Lanes more = load(x, sorted_picks[first + n] * packs + i % packs);
    EACH_LANE(v) total[v] += more[v];
  }
  if (for_centres) {
    EACH_LANE(v) total[v] /= -1.f - count;
  }
  FINISH(i, total);
}
