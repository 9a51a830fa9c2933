/* libFuzzer's entry points, for the target that FUZZ_TARGET names. tests/fuzz/run.sh starts it. */
#define _POSIX_C_SOURCE 200809L
#include "base/utf8.h"
#include "device/shapes.h"
#include "fuzz.h"

#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ALLOCATED = 16 << 20, LEAST_REUSED = 128 << 10, REUSED_BLOCKS = 32 };

static const struct {
    const char *name;
    fuzz_target *run;
} targets[] = {{"json", fuzz_json},           {"safetensors", fuzz_safetensors},
               {"data", fuzz_data},           {"cache", fuzz_cache},
               {"tokenizer", fuzz_tokenizer}, {"model", fuzz_model},
               {"arrow", fuzz_arrow},         {"checkpoint", fuzz_checkpoint},
               {"config", fuzz_config},       {"flags", fuzz_flags},
               {"rows", fuzz_rows},           {"adapter", fuzz_adapter},
               {"pattern", fuzz_pattern},     {"template", fuzz_template}};

void require(bool holds, const char *message) {
    if (holds) return;
    __sanitizer_report_error_summary(message); /* libFuzzer has closed stderr */
    abort();
}

/* Large blocks are used again, since mapping them anew would take most of a run's time. */
static struct block {
    void *memory;
    size_t bytes;
    bool idle;
} blocks[REUSED_BLOCKS];

static void *allocate(void *live, size_t bytes) {
    if (bytes > MOST_ALLOCATED) return NULL;
    ++*(int64_t *)live;
    if (bytes < LEAST_REUSED) return malloc(bytes);
    struct block *b = blocks;
    while (b < blocks + REUSED_BLOCKS && b->memory && (!b->idle || b->bytes != bytes)) b++;
    if (b == blocks + REUSED_BLOCKS) return malloc(bytes);
    *b = (struct block){b->memory ? b->memory : malloc(bytes), bytes, false};
    ASAN_UNPOISON_MEMORY_REGION(b->memory, bytes);
    return b->memory;
}

static void release(void *live, void *memory) {
    --*(int64_t *)live;
    for (struct block *b = blocks; b < blocks + REUSED_BLOCKS; b++) {
        if (b->memory != memory) continue;
        REQUIRE(!b->idle);
        ASAN_POISON_MEMORY_REGION(memory, b->bytes);
        b->idle = true;
        return;
    }
    free(memory);
}

static fuzz_target *chosen_target(void) {
    const char *name = getenv("FUZZ_TARGET");
    for (int i = 0; name && i < TKI_COUNT(targets); i++)
        if (strcmp(name, targets[i].name) == 0) return targets[i].run;
    fprintf(stderr, "FUZZ_TARGET names no target\n");
    exit(2);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    int64_t live = 0;
    fuzz_target *const run = chosen_target();
    const bool has_weights = run == fuzz_model || run == fuzz_adapter || run == fuzz_checkpoint;
    tk_context *tk = tk_open((tk_context_desc){.backend = has_weights ? NULL : tk_shapes_only(),
                                               .threads = 1,
                                               .ranks.count = 1,
                                               .allocator = {allocate, release, &live}});
    run(tk, (tk_bytes){(const char *)bytes, (int64_t)size});
    char shown[sizeof tk->env.message];
    snprintf(shown, sizeof shown, "%s", tk_error(tk));
    tki_make_printable(shown);
    REQUIRE(tk_ok(tk) || (*shown && strcmp(shown, tk_error(tk)) == 0));
    tk_close(tk);
    REQUIRE(live == 0);
    return 0;
}
