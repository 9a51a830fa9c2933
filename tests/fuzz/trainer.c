/* The trainer's readers: Arrow folders, configurations and flags. */
#define JOINED_HEADER
#include "apps/cli/gpu.h"
#include "apps/train/arrow.h"
#include "apps/train/model.h"
#include "apps/train/table.h"
#include "fuzz.h"

#include <setjmp.h>
#include <string.h>

enum { MOST_WORDS = 64, MOST_FLAGS = 1024, MOST_BYTES = 1 << 16 };

void fuzz_arrow(tk_context *tk, tk_bytes input) {
    unpack(input);
    tk_dataset dataset = {.path = "."};
    arrow *opened = open_arrow(tk, &dataset, false);
    dataset.version = 0; /* no cache */
    read_batches(tk, &dataset);
    close_arrow(opened);
}

static jmp_buf refused;

/* The trainer is compiled with this for exit. */
_Noreturn void fuzz_exit(int status) {
    REQUIRE(status >= 0 && status <= 2);
    longjmp(refused, 1);
}

const tk_backend *choose_gpu(gpu_request request) {
    if (request.required) fuzz_exit(1);
    return NULL;
}

/* Reads the options as a new process would. */
static void start(tk_context *tk, int count, char **words) {
    static options *o, unset;
    static flag unset_flags[MOST_FLAGS];
    if (!o) {
        unset = *(o = parse_options(1, words));
        REQUIRE(o->table.count <= MOST_FLAGS);
        memcpy(unset_flags, o->table.flags, (size_t)o->table.count * sizeof(flag));
    }
    *o = unset;
    memcpy(o->table.flags, unset_flags, (size_t)o->table.count * sizeof(flag));
    if (!setjmp(refused)) model_of(read_options(count, words), tk);
}

/* The input as a string in which no path can lead out of the folder, with an escape or without. */
static char *confined(tk_bytes input) {
    static char text[MOST_BYTES + 1];
    int64_t size = 0;
    for (; size < input.count && size < MOST_BYTES; size++) {
        const char c = input.bytes[size];
        text[size] = (char)(c == '/' || c == '\\' || !c ? '_' : c);
    }
    text[size] = '\0';
    return text;
}

/* Two YAML files, and the hostfile that they may name. */
void fuzz_config(tk_context *tk, tk_bytes input) {
    char *text = confined(input), *words[] = {"train", "--dry_run=1", "--config", "a.yml", "b.yml"};
    unpack((tk_bytes){text, (int64_t)strlen(text)});
    start(tk, strstr(text, "==> b.yml <==\n") ? 5 : 4, words);
}

/* A command line, with white space between its words. */
void fuzz_flags(tk_context *tk, tk_bytes input) {
    char *words[MOST_WORDS] = {"train"};
    int count = 1;
    for (char *word = strtok(confined(input), " \n"); word && count < MOST_WORDS; word = strtok(NULL, " \n"))
        words[count++] = word;
    start(tk, count, words);
}
