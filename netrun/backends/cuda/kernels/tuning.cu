// What the autotuner checks cuDNN's plans with. V is 1.

// Values from -1 to 1, which bfloat16 and tf32 hold exactly.
KERNEL noise(unsigned threads, unsigned key, T* y) {
  EACH_THREAD(i);
  narrow((draw(key, i) % 129) / 64.f - 1.f, y[i]);
}

// Sets `differs` if a value of y, whose rows of `length` have a gap after each, is far from the one that is wanted.
KERNEL compare(unsigned threads, const T* y, unsigned length, unsigned gap, const T* wanted, float slack, int* differs) {
  EACH_THREAD(i);
  const float got = widen(y[i + i / length * gap]), want = widen(wanted[i]);
  if (!(fabsf(got - want) <= slack + 0.02f * fabsf(want))) *differs = 1;
}
