// Between a tensor and vectors whose lanes are different tiles: whole images, or equal parts of them.
// All lanes then do the same sums, so vectors are full however few the channels or short the rows.
// The vectors hold floats, or half as many doubles.

#define RUN_AHEAD 256  // bytes. A vector's lanes are more streams than the prefetchers follow.
enum { RUN = 3 };  // a box's last axis

INLINE long lanes_for(long dtype) { return dtype == FLOAT64 ? LANES / 2 : LANES; }

INLINE long count_lanes(const Arguments *a, const Tiling *t) { return a->images * t->tiles[Z] * t->tiles[Y] * t->tiles[X]; }
INLINE long count_lane_blocks(const Arguments *a) { return CEIL_DIV(count_lanes(a, details_of(a)), lanes_for(a->dtype)); }
INLINE const Pass *passes_of(const Tiling *t) { return (const Pass *)(t + 1); }
INLINE const Offsets *offsets_of(const Tiling *t) { return (const Offsets *)(passes_of(t) + t->passes); }

// Where each lane's box lies.
typedef struct {
    long at[LANES], lowest, highest;
    ivec start[4];               // along each axis. A double has two equal entries.
    long latest[4], earliest[4];  // of those
} Corners;

static void find_corners(const Arguments *a, const Box *b, long block, Corners *c) {
    const Tiling *t = details_of(a);
    const long lanes = lanes_for(a->dtype), entries = LANES / lanes, real = count_lanes(a, t) - block * lanes;
    long rest = block * lanes, index[3];
    for (int axis = X; axis >= Z; axis--) index[axis] = rest % t->tiles[axis], rest /= t->tiles[axis];
    EACH(lane, lanes) {
        c->at[lane] = lane < real ? rest * b->image_step : c->at[0];
        EACH(axis, 4) {
            // A lane to spare lies wholly in the padding.
            const long start = lane < real ? b->start[axis] + b->advance[axis] * index[b->along[axis]] : b->limit[axis];
            if (lane < real) c->at[lane] += start * b->step[axis];
            EACH(entry, entries) c->start[axis][lane * entries + entry] = start;
            c->earliest[axis] = lane ? MIN(c->earliest[axis], start) : start;
            c->latest[axis] = lane ? MAX(c->latest[axis], start) : start;
        }
        c->lowest = lane ? MIN(c->lowest, c->at[lane]) : c->at[0];
        c->highest = lane ? MAX(c->highest, c->at[lane]) : c->at[0];
        int axis = X;
        for (; axis >= Z && ++index[axis] == t->tiles[axis]; axis--) index[axis] = 0;
        rest += axis < Z;
    }
}

INLINE int are_all_inside(const Box *b, const Corners *c, int axis, long first, long end) {
    return c->earliest[axis] + first >= 0 && c->latest[axis] + end <= b->limit[axis];
}

INLINE ivec lanes_inside(const Box *b, const Corners *c, int axis, long i) {
    return (uvec)(c->start[axis] + (int32_t)i) < (uint32_t)b->limit[axis];
}

INLINE vec load_numbers(const int dtype, const char *tensor, long at) {
    if (dtype == FLOAT64) return load((const float *)tensor + 2 * at);
    return widen(dtype, tensor + at * bytes_in(dtype), LANES);
}

INLINE void store_numbers(const int dtype, char *tensor, long at, vec v, long count) {
    if (dtype == FLOAT64) store_some((float *)tensor + 2 * at, v, 2 * count);
    else if (dtype == FLOAT16) store_some_halves((uint16_t *)tensor + at, to_float16s(v), count);
    else put(dtype, tensor, at, v, count);
}

// With zeros for what lies outside the tensor's memory.
OUT_OF_LINE vec load_at_edge(long dtype, const char *tensor, long at, long elements) {
    const long bytes = bytes_in(dtype), first = MAX(0, at), end = MIN(elements, at + lanes_for(dtype));
    vec held = {0};
    if (first < end) memcpy((char *)&held + (first - at) * bytes, tensor + first * bytes, (end - first) * bytes);
    return load_numbers(dtype, (const char *)&held, 0);
}

INLINE void transpose_numbers(const int dtype, vec *rows) {
    if (dtype == FLOAT64) transpose_doubles(rows);
    else transpose(rows);
}

// One run of each lane's box. It reads whatever lies in the padding's place, and masks that afterwards.
// It writes whole blocks, so up to LANES - 1 vectors too many.
INLINE void interleave_run(const int dtype, const Box *b, const Corners *c, const char *tensor, long at, long size, ivec inside,
                           int is_inside, long ahead, vec *to) {
    const int lanes = lanes_for(dtype);
    for (long i = 0; i < size; i += lanes, at += lanes, to += lanes) {
        vec rows[LANES];
        if (LIKELY(c->lowest + at >= 0 && c->highest + at + lanes <= b->elements)) {
            UNROLLED for (int lane = 0; lane < lanes; lane++) {
                rows[lane] = load_numbers(dtype, tensor, c->at[lane] + at);
                __builtin_prefetch(tensor + (c->at[lane] + at + ahead) * bytes_in(dtype));
            }
        } else {
            EACH(lane, lanes) to[lane] = load_at_edge(dtype, tensor, c->at[lane] + at, b->elements);
            UNROLLED for (int lane = 0; lane < lanes; lane++) rows[lane] = to[lane];
        }
        transpose_numbers(dtype, rows);
        UNROLLED for (int j = 0; j < lanes; j++) to[j] = rows[j];
        if (!is_inside || !are_all_inside(b, c, RUN, i, MIN(size, i + lanes)))
            UNROLLED for (int j = 0; j < lanes; j++) to[j] = (vec)((ivec)rows[j] & inside & lanes_inside(b, c, RUN, i + j));
    }
}

INLINE void deinterleave_run(const int dtype, const Box *b, const Corners *c, char *tensor, long at, long size, ivec inside,
                             int is_inside, long ahead, const vec *from) {
    const int lanes = lanes_for(dtype);
    for (long i = 0; i < size; i += lanes, at += lanes, from += lanes) {
        const long count = MIN(lanes, size - i);
        vec rows[LANES];
        UNROLLED for (int j = 0; j < lanes; j++) rows[j] = from[j];
        transpose_numbers(dtype, rows);
        if (LIKELY(is_inside && are_all_inside(b, c, RUN, i, i + count))) {
            UNROLLED for (int lane = 0; lane < lanes; lane++) {
                store_numbers(dtype, tensor, c->at[lane] + at, rows[lane], count);
                __builtin_prefetch(tensor + (c->at[lane] + at + ahead) * bytes_in(dtype));
            }
            continue;
        }
        const ivec left = ((int32_t)(b->limit[RUN] - i) - c->start[RUN]) & inside;
        UNROLLED for (int lane = 0; lane < lanes; lane++) {
            const long own = MIN(count, left[lane * (LANES / lanes)]);
            if (own > 0) store_numbers(dtype, tensor, c->at[lane] + at, rows[lane], own);
            __builtin_prefetch(tensor + (c->at[lane] + at + ahead) * bytes_in(dtype));
        }
    }
}

INLINE void move_box(const int dtype, const int is_written, const Box *b, const Corners *c, char *tensor, long channel, long channels, vec *own) {
    long size[4];
    EACH(axis, 4) size[axis] = axis == b->channel_axis ? channels * b->channel_step / b->step[axis] : b->size[axis];
    const long ahead = size[2] > 1 && b->step[2] > size[RUN] ? b->step[2] : RUN_AHEAD / bytes_in(dtype);
    EACH(i, size[0]) EACH(j, size[1]) {
        const ivec outer = lanes_inside(b, c, 0, i) & lanes_inside(b, c, 1, j);
        const int is_outer_inside = are_all_inside(b, c, 0, i, i + 1) && are_all_inside(b, c, 1, j, j + 1);
        EACH(k, size[2]) {
            const long at = channel * b->channel_step + i * b->step[0] + j * b->step[1] + k * b->step[2];
            vec *run = own + i * b->own_step[0] + j * b->own_step[1] + k * b->own_step[2];
            const ivec inside = outer & lanes_inside(b, c, 2, k);
            const int is_inside = is_outer_inside && are_all_inside(b, c, 2, k, k + 1);
            if (is_written) deinterleave_run(dtype, b, c, tensor, at, size[RUN], inside, is_inside, ahead, run);
            else interleave_run(dtype, b, c, tensor, at, size[RUN], inside, is_inside, ahead, run);
        }
    }
}

#define MOVE_BOX(is_written)                                                                                 \
    if (dtype == FLOAT32) move_box(FLOAT32, is_written, b, c, (char *)tensor, channel, channels, own);       \
    else if (dtype == FLOAT64) move_box(FLOAT64, is_written, b, c, (char *)tensor, channel, channels, own);  \
    else if (dtype == FLOAT16) move_box(FLOAT16, is_written, b, c, (char *)tensor, channel, channels, own);  \
    else move_box(BFLOAT16, is_written, b, c, (char *)tensor, channel, channels, own)

// Both take so many channels, from that one on.
OUT_OF_LINE void interleave(long dtype, const Box *b, const Corners *c, const void *tensor, long channel, long channels, vec *own) { MOVE_BOX(0); }
OUT_OF_LINE void deinterleave(long dtype, const Box *b, const Corners *c, void *tensor, long channel, long channels, vec *own) { MOVE_BOX(1); }

// A task's part of the weight. With several groups it has all their channels and filters.
typedef struct { long group, groups, filter, filters, channel, channels; } Cut;

INLINE long count_filter_cuts(const Arguments *a) {
    const Tiling *t = details_of(a);
    return CEIL_DIV(a->groups, a->groups_at_once) * CEIL_DIV(a->filters, t->filters_at_once);
}

INLINE Cut cut_at(const Arguments *a, long index, long channel) {
    const Tiling *t = details_of(a);
    const long in_group = CEIL_DIV(a->filters, t->filters_at_once);
    const long group = index / in_group * a->groups_at_once, filter = index % in_group * t->filters_at_once;
    return (Cut){group,   MIN(a->groups_at_once, a->groups - group),      filter, MIN(t->filters_at_once, a->filters - filter),
                 channel, MIN(t->channels_at_once, a->channels - channel)};
}

INLINE vec splat_number(const int is_double, const void *numbers, long i) {
    return is_double ? (vec)(((const double *)numbers)[i] - (doubles){0}) : splat(((const float *)numbers)[i]);
}

INLINE vec add_numbers(const int is_double, vec a, vec b) { return is_double ? (vec)((doubles)a + (doubles)b) : a + b; }
INLINE vec add_product_of(const int is_double, vec sum, vec a, vec b) { return is_double ? add_doubles(sum, a, b) : add_product(sum, a, b); }

// A register tile is `width` filters by `length` pixels or terms. Each of those has its address in a register.
#define LONGEST_TILE 8
#define TILE_LENGTH(width) MIN(LONGEST_TILE, REGISTERS * 3 / 4 / (width))
#define WIDEST_TILE (REGISTERS / 4)
#define EACH_OF_TILE UNROLLED for (int f = 0; f < width; f++) UNROLLED for (int i = 0; i < length; i++)

// Runs the statement with `name` as a constant, equal to `value`, which is from 1 to `most`.
#define CASE_OF(name, n, most, ...) case n: if (n <= (most)) { const int name = n; __VA_ARGS__; } break;
#define AS_CONSTANT(name, value, most, ...)                                                                                    \
    switch (value) {                                                                                                           \
        CASE_OF(name, 1, most, __VA_ARGS__) CASE_OF(name, 2, most, __VA_ARGS__) CASE_OF(name, 3, most, __VA_ARGS__)            \
        CASE_OF(name, 4, most, __VA_ARGS__) CASE_OF(name, 5, most, __VA_ARGS__) CASE_OF(name, 6, most, __VA_ARGS__)            \
        CASE_OF(name, 7, most, __VA_ARGS__) CASE_OF(name, 8, most, __VA_ARGS__)                                                \
    }
