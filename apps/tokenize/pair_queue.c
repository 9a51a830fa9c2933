/* A binary heap: entry i comes before its children, which are entries 2i + 1 and 2i + 2. */
#include "pair_queue.h"

#include "grow.h"

static bool comes_before(const queued_pair *a, const queued_pair *b) {
    if (a->count != b->count) return a->count > b->count;
    if (a->left != b->left) return a->left < b->left;
    return a->right < b->right;
}

void push_pair(pair_queue *queue, queued_pair pair) {
    queue->entries = with_room(queue->entries, &queue->capacity, queue->size + 1, sizeof pair);
    int64_t hole = queue->size;
    queue->size++;
    while (hole > 0) {
        const int64_t parent = (hole - 1) / 2;
        if (!comes_before(&pair, &queue->entries[parent])) break;
        queue->entries[hole] = queue->entries[parent];
        hole = parent;
    }
    queue->entries[hole] = pair;
}

queued_pair pop_pair(pair_queue *queue) {
    queued_pair *const entries = queue->entries;
    const queued_pair first = entries[0];
    queue->size--;
    const queued_pair last = entries[queue->size];
    int64_t hole = 0;
    for (int64_t child = 1; child < queue->size; child = 2 * hole + 1) {
        if (child + 1 < queue->size && comes_before(&entries[child + 1], &entries[child])) child++;
        if (!comes_before(&entries[child], &last)) break;
        entries[hole] = entries[child];
        hole = child;
    }
    entries[hole] = last;
    return first;
}
