// What keeps Winograd's results those of the direct sum, up to rounding.
//
// A tile's outputs are sums of products that largely cancel. So each gets the rounding error of the
// largest, and any NaN, though its own window may hold only zeros. Outputs that this could spoil
// are summed again directly. And a filter that counts is not transformed at all.

// As shares of a tile's largest product.
#define NOISE 0x1p-18f  // four times the largest rounding error
#define QUIET 0x1p-9f   // under this, the errors take about half of an output's digits
#define HUSHED 0x1p-12f // two neighbours are seldom both under this by chance

INLINE int is_finite(vec largest_product) { return lanes_less(largest_product, splat(1e37f)) == ALL_LANES; }  // with room for their sums
INLINE unsigned lanes_not_zero(vec v) { return lanes_less(choose(v != 0, splat(-1), (vec){0}), (vec){0}); }

// `largest`, or NaN if any product is one. Each product is a term of a corner of the tile.
INLINE vec or_nan(vec largest, vec sum_of_corners) { return madd(sum_of_corners, (vec){0}, largest); }

// The lanes are filters. One is quiet by chance, but all only where the window's input is.
INLINE int is_doubtful(vec magnitude, vec largest_product) {
    const unsigned alive = lanes_less((vec){0}, largest_product), quiet = lanes_less(magnitude, QUIET * largest_product);
    return (lanes_less(magnitude, NOISE * largest_product) != 0) | (alive && quiet == alive) | !is_finite(largest_product);
}

// A filter may read only the channels that are quiet. Then it has neighbouring outputs that both are.
INLINE unsigned lanes_hushed(vec larger_of_two, vec largest_product) { return lanes_less(larger_of_two, HUSHED * largest_product); }

// Whether any filter has only whole numbers of 256ths, or one magnitude besides zero. Programs compare
// the sums of such a filter for equality. Its taps lie `stride` vectors apart.
static int any_filter_counts(const vec *taps, long stride, long count) {
    unsigned whole = ALL_LANES, uniform = ALL_LANES, alive = 0;
    vec largest = {0};
    for (long i = 0; i < count && (whole | uniform); i++) {
        const vec tap = magnitude_of(taps[i * stride]), parts = at_most(0x1p23f, 256 * tap);
        whole &= ~lanes_not_zero(parts + 0x1p23f - 0x1p23f - parts);
        uniform &= ~(alive & lanes_not_zero(tap) & lanes_not_zero(tap - largest));
        alive |= lanes_not_zero(tap), largest = larger(largest, tap);
    }
    return ((whole | uniform) & alive) != 0;
}

typedef struct { long image, z, y, x; } Pixel;

// The channels of the input that an element of the filter meets for an output. Null in the padding.
INLINE const float *met_by(const Arguments *a, const float *input, const Pixel *at, long kz, long ky, long kx) {
    const float *row = row_of(a, input, at->image, at->z * a->stride[Z] - a->padding[Z] + kz, at->y * a->stride[Y] - a->padding[Y] + ky);
    const long x = at->x * a->stride[X] - a->padding[X] + kx;
    return row && 0 <= x && x < a->in_size[X] ? row + x * a->in_stride[X] : NULL;
}

#define EACH_ELEMENT EACH(kz, a->kernel[Z]) EACH(ky, a->kernel[Y]) EACH(kx, a->kernel[X])

// `input` starts at a group's first channel.
static int sees_only_zeros(const Arguments *a, const float *input, const Pixel *at) {
    EACH_ELEMENT {
        const float *pixel = met_by(a, input, at, kz, ky, kx);
        if (pixel && a->in_channel == 1) {
            EACH_VECTOR(c, a->channels) if (lanes_not_zero(load_some(pixel + c, lanes))) return 0;
        } else if (pixel) {
            EACH(c, a->channels) if (pixel[c * a->in_channel] != 0) return 0;
        }
    }
    return 1;
}

// For one vector of filters of a packed panel, whose terms lie `stride` vectors apart.
static vec sum_directly(const Arguments *a, const float *input, const Pixel *at, const vec *filters, long stride) {
    vec total = {0};
    EACH_ELEMENT {
        const float *pixel = met_by(a, input, at, kz, ky, kx);
        vec sums[4] = {0};
        for (long c = 0; pixel && c < a->channels; c += 4)
            UNROLLED for (int i = 0; i < 4; i++)
                if (LIKELY(c + i < a->channels)) sums[i] = madd(splat(pixel[(c + i) * a->in_channel]), filters[(c + i) * stride], sums[i]);
        total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
        filters += a->channels * stride;
    }
    return total;
}
