// Long sums. Adding term after term loses a digit for each tenfold of their number, so registers
// sum a short stretch from zero, and the stretches are gathered in a Total.

#define LONGEST_STRETCH 128
// Of about equal length, for a loop of `count` steps with `terms` in each.
#define STRETCH(count, terms) CEIL_DIV(count, CEIL_DIV(count, MAX(1, LONGEST_STRETCH / (terms))))
#define EACH_STRETCH(start, count, length) for (long start = 0; start < (count); start += (length))
#define WITHIN(i, start, count, length) \
    EACH(i, (count) % (length) ? MIN(length, (count) - (start)) : (length))

typedef struct { vec sum, lost; } Total;

// With many stretches, what each addition loses is made up for in the next (Kahan).
INLINE void gather(Total *total, vec stretch, int is_first, const long terms) {
    if (terms <= LONGEST_STRETCH) {
        total->sum = stretch;
    } else if (terms <= 32 * LONGEST_STRETCH) {
        total->sum = is_first ? stretch : total->sum + stretch;
    } else {
        if (is_first) *total = (Total){0};
        vec addend = stretch + total->lost, sum = total->sum + addend, lost = addend - (sum - total->sum);
        *total = (Total){sum, choose(lost - lost == 0, lost, (vec){0})};  // an infinity stays one
    }
}

// For a block of them. The barrier keeps the totals in memory, and so the registers for the sums.
#define GATHER(totals, sums, rows, columns, is_first, terms) do {                                  \
    if (is_first) UNROLLED for (int r = 0; r < (rows); r++) UNROLLED for (int c = 0; c < (columns); c++) \
        gather(&totals[r][c], sums[r][c], 1, terms);                                               \
    else UNROLLED for (int r = 0; r < (rows); r++) UNROLLED for (int c = 0; c < (columns); c++)    \
        gather(&totals[r][c], sums[r][c], 0, terms);                                               \
    if ((terms) > LONGEST_STRETCH) __asm__("" : "+m"(totals));                                     \
} while (0)
