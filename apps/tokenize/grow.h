/* Arrays that grow. Unlike those in an arena, they leave no old copies behind. */
#pragma once
#include "apps/cli/flags.h"

#include <stdlib.h>

/* The array, moved if need be, with room for `count` items. The new ones are not set. It exits if memory runs out. */
static inline void *with_room(void *items, int64_t *capacity, int64_t count, size_t item_size) {
    if (count <= *capacity) return items;
    *capacity = count + count / 2;
    return needed(realloc(items, (size_t)*capacity * item_size));
}
