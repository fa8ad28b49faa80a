// A convolution with channels first and too few filters in a group for a GEMM: depthwise, or nearly so.
// The lanes run along a row of the output, and each weight is read where it lies. A task takes a patch and a
// block of the groups. What the patch sees is copied as in planar.c.

#define PIECES_AT_ONCE 8
#define OUTPUTS_AHEAD 512

typedef struct { long seen, weight; } Term;
typedef struct { const char *next; long step; } Fetch;  // of the input that will be copied next

// Of one filter. A piece's `to` is its place in the output.
static void apply_stencil(const Epilogue *given, Fetch *fetch, long out_stride, const float *seen, const float *weight, const Term *terms, long count,
                          const Piece *pieces, const Piece *end, long place, float bias) {
    const Epilogue e = *given;
    for (; pieces < end; pieces += PIECES_AT_ONCE) {
        const float *from[PIECES_AT_ONCE];
        vec totals[PIECES_AT_ONCE];
        UNROLLED for (int r = 0; r < PIECES_AT_ONCE; r++) from[r] = seen + pieces[r].from, totals[r] = splat(bias);
        for (long done = 0; done < count; done += LONGEST_K_BLOCK) {
            vec sums[PIECES_AT_ONCE] = {0};
            for (const Term *term = terms + done, *last = terms + MIN(count, done + LONGEST_K_BLOCK); term < last; term++) {
                const vec factor = splat(weight[term->weight]);
                UNROLLED for (int r = 0; r < PIECES_AT_ONCE; r++) sums[r] = madd(load(from[r] + term->seen), factor, sums[r]);
            }
            UNROLLED for (int r = 0; r < PIECES_AT_ONCE; r++) totals[r] += sums[r];
        }
        for (long i = 0; i < fetch->step; i += 64) __builtin_prefetch(fetch->next + i, 0, 2);
        fetch->next += fetch->step;
        EACH(r, MIN(PIECES_AT_ONCE, end - pieces)) {
            __builtin_prefetch(e.output + place + pieces[r].to + OUTPUTS_AHEAD, 1, 2);
            finish_spaced(&e, place + pieces[r].to, out_stride, totals[r], pieces[r].lanes);
        }
    }
}

static void stencil_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    // A thread's tasks follow each other down a plane.
    const long patches = count_patches(a) / a->images, block = task / patches % a->blocks;
    const Patch at = patch_at(a, task / (patches * a->blocks) * patches + task % patches);
    const long size = filter_size(a), count = at.height * CEIL_DIV(at.width, LANES), at_once = a->groups_at_once;
    Piece *pieces = TAKE(scratch, Piece, a->patch_height * CEIL_DIV(a->patch_width, LANES) + PIECES_AT_ONCE), *piece = pieces;
    Term *terms = TAKE(scratch, Term, a->channels * size);
    float *seen = TAKE(scratch, float, at_once * a->channels * steps_of_copy(a, largest_patch(a)).channel + LANES);
    if (is_measuring(o)) return;

    const Steps s = steps_of_copy(a, at);
    const Epilogue e = epilogue_of(o, a->activation);
    memset(seen, 0, sizeof(float) * (at_once * a->channels * s.channel + LANES));
    EACH(y, at.height) EACH_VECTOR(x, at.width) *piece++ = (Piece){y * a->stride[Y] * s.row + x, y * a->out_stride[Y] + x * a->out_stride[X], 0, lanes};
    EACH(r, PIECES_AT_ONCE) piece[r] = (Piece){0};
    EACH(i, size) {
        const Term term = {element_in_phases(a, &s, i), element_at(a, i)};
        EACH(c, a->channels) terms[c * size + i] = (Term){term.seen + c * s.channel, term.weight + c * a->weight_channel};
    }

    const long place = place_of(a, at.image, at.z, at.top, at.left), end = PART(a->groups, block + 1, a->blocks);
    for (long first = PART(a->groups, block, a->blocks); first < end; first += at_once) {
        const long groups = MIN(at_once, end - first);
        if (size) copy_seen(a, o->input + first * a->channels * a->in_channel, &at, groups * a->channels, &s, seen);
        const long down = a->stride[Y] * a->in_stride[Y], floats = groups * at.height * MAX(down, a->in_size[X]);
        const float *next = o->input + at.image * a->in_image + first * a->channels * a->in_channel + at.z * a->stride[Z] * a->in_stride[Z] + at.top * down + floats;
        Fetch fetch = {(const char *)next, sizeof(float) * floats / (groups * a->filters * CEIL_DIV(count, PIECES_AT_ONCE))};
        if (a->channels > 1 || at.width < a->out_size[X]) fetch.step = 0;
        EACH(g, groups) EACH(f, a->filters) {
            const long filter = (first + g) * a->filters + f;
            apply_stencil(&e, &fetch, a->out_stride[X], seen + g * a->channels * s.channel, o->weight + (first + g) * a->weight_group + f * a->weight_filter,
                          terms, a->channels * size, pieces, piece, place + filter * a->out_channel, o->bias ? o->bias[filter] : 0);
        }
    }
}
EXPORT_WITH_SCRATCH(stencil, stencil_task, count_patches(a) * a->blocks)
