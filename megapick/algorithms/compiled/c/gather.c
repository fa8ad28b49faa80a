// Rows of a table, which is the weight, at the indices in the input. A task takes a row.
// `filters` counts the table's rows, and `channels` the bytes of each.

static void gather_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const int64_t index = ((const int64_t *)o->input)[task];
    if (index < 0 || index >= a->filters) __atomic_store_n(o->has_failed, 1, __ATOMIC_RELAXED);
    else memcpy((char *)o->output + task * a->channels, (const char *)o->weight + index * a->channels, a->channels);
}
EXPORT(gather, gather_task, a->images)
