// Consecutive layers with channels last, a few rows at a time. What lies between two of them passes
// through a ring of rows in the thread's own scratch, and so stays in its cache.
//
// It runs only inside a chain, where the layers are the calls after its own.
// A task takes a block of one image's last rows,
// and pulls from each earlier layer just the rows that it needs next. No sum changes.

typedef struct {
    const Band *band;
    void *const *addresses;  // of its call in the chain
    const char *input, *residual;
    char *output;
    long done;  // rows of its output
} BandedLayer;

static void run_rows(const BandedLayer *layer, long end, char *scratch) {
    Arguments a = layer->band->arguments;
    const long row_bytes = layer->band->row_bytes, first = layer->done;
    a.out_size[Y] = end - first, a.padding[Y] -= first * a.stride[Y];
    a.blocks = CEIL_DIV(a.out_size[Y] * a.out_size[X], layer->band->most_pixels);
    Counter share = {0};
    Team team = {.shares = &share};
    ((Kernel *)layer->addresses[FUNCTION])(&(Member){&team}, &a, layer->input, layer->addresses[WEIGHT], layer->addresses[BIAS],
                                    layer->residual ? layer->residual + first * row_bytes : NULL,
                                    layer->output + (first & (layer->band->ring - 1)) * row_bytes, scratch);
}

static void pull_rows(BandedLayer *layers, long index, long until, char *scratch) {
    BandedLayer *layer = &layers[index];
    const Arguments *a = &layer->band->arguments;
    for (const long ring = layer->band->ring; layer->done < until;) {
        long end = MIN(until, layer->done + layer->band->rows);
        if (ring) end = MIN(end, (layer->done / ring + 1) * ring);
        if (index) pull_rows(layers, index - 1, MIN(a->in_size[Y], seen_by(a, Y, end) - a->padding[Y]), scratch);
        run_rows(layer, end, scratch);
        layer->done = end;
    }
}

// `o->input` has the layers' addresses.
static void bands_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Band *bands = details_of(a);
    const long count = a->layers, image = task / a->blocks, height = bands[count - 1].arguments.out_size[Y];
    BandedLayer layers[count];
    long most_bytes = 0;
    EACH(i, count) {
        layers[i] = (BandedLayer){&bands[i], .output = TAKE(scratch, char, bands[i].ring * bands[i].row_bytes)};
        most_bytes = MAX(most_bytes, bands[i].arguments.scratch_bytes);
    }
    char *for_kernels = TAKE(scratch, char, most_bytes);
    if (is_measuring(o)) return;

    for (long i = count - 1, first = PART(height, task % a->blocks, a->blocks); i >= 0; i--) {
        BandedLayer *layer = &layers[i];
        const Arguments *own = &bands[i].arguments;
        const long start = image * own->out_size[Y] * bands[i].row_bytes;
        char *const *at = (char *const *)(layer->addresses = (void *const *)o->input + SLOTS * i);
        layer->input = i ? layers[i - 1].output : at[INPUT] + image * bands[i].image_bytes;
        layer->residual = at[RESIDUAL] ? at[RESIDUAL] + start : NULL;
        if (!bands[i].ring) layer->output = at[OUTPUT] + start;
        layer->done = first, first = MAX(0, first * own->stride[Y] - own->padding[Y]);
    }
    pull_rows(layers, count - 1, PART(height, task % a->blocks + 1, a->blocks), for_kernels);
}
EXPORT_WITH_SCRATCH(banded_layers, bands_task, a->images * a->blocks)

long megapick_plan_bands(Arguments *a) { return megapick_plan_banded_layers(a); }

void megapick_bands(Member *m, const Arguments *a, const void *input, const void *weight, const void *bias, const void *residual,
                    void *output, char *scratch) {
    void *addresses[a->layers][SLOTS];
    EACH(i, a->layers) EACH(place, SLOTS) addresses[i][place] = address_in(m->team, m->call + 1 + i, place);
    m->call += a->layers;
    megapick_banded_layers(m, a, addresses, NULL, NULL, NULL, NULL, scratch);
}
