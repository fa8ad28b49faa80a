// Long sums. Adding term after term loses a digit for each tenfold of their number, so registers
// sum a short K block from zero, and the K blocks are added to a total. That is carried into a
// grand total before it grows long itself. The order depends on the number of terms alone.

#define K_BLOCKS_IN_A_TOTAL 32

// The length of near-equal blocks of `count` terms.
INLINE long block_length(long count, long longest) {
    return count <= longest ? count : CEIL_DIV(count, CEIL_DIV(count, longest));
}

// What the addition loses stays in the total, and is made up for in the next (Kahan).
INLINE void carry(vec *grand, vec *total) {
    vec sum = *grand + *total, lost = *total - (sum - *grand);
    *grand = sum;
    *total = choose(lost - lost == 0, lost, (vec){0});  // an infinity stays one
}

INLINE double total_of(Wide v) {
    double total = 0;
    UNROLLED for (int i = 0; i < LANES / 2; i++) total += v.low[i] + v.high[i];
    return total;
}
