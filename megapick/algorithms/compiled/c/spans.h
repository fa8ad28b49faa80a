// A long sum is cut into spans. Tasks sum them apart, into the shared scratch, and a second phase adds
// them up in order. So a small output keeps all the threads busy, and no sum runs long enough to lose digits.
// `splits` is the number of spans. With one there is no second phase.

// For so many sums in each span.
INLINE float *take_spans(const Arguments *a, Scratch *scratch, long sums) { return TAKE_SHARED(scratch, float, a->splits > 1 ? a->splits * sums : 0); }

INLINE vec sum_of_spans(const Arguments *a, const float *first, long stride, long lanes) {
    vec grand = {0}, total = {0};
    EACH(span, a->splits) total += load_some(first + span * stride, lanes), carry(&grand, &total);
    return grand + total;
}
