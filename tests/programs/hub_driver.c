/* Calls the functions of apps/cli/hub.h:  hub_driver ACTION NAME [ACTION NAME...]
 *
 * `small` and `all` print the model's folder, and `threads` does as `all` on four threads at once. `is-name` prints yes
 * or no. `run` has a shell run the next word, for a change between two calls. */
#include "apps/cli/hub.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *print_folder(void *name) {
    puts(model_folder(name, HUB_ALL_FILES));
    return NULL;
}

static void print_on_threads(char *name) {
    enum { THREADS = 4 };
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        if (pthread_create(&threads[i], NULL, print_folder, name) != 0) exit(2);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

int main(int argc, char **argv) {
    if (model_folder(NULL, HUB_ALL_FILES) || is_hub_name(NULL)) return 2;
    for (int i = 1; i + 1 < argc; i += 2) {
        const char *action = argv[i];
        char *name = argv[i + 1];
        if (strcmp(action, "small") == 0) {
            puts(model_folder(name, HUB_SMALL_FILES));
        } else if (strcmp(action, "all") == 0) {
            print_folder(name);
        } else if (strcmp(action, "threads") == 0) {
            print_on_threads(name);
        } else if (strcmp(action, "is-name") == 0) {
            puts(is_hub_name(name) ? "yes" : "no");
        } else if (strcmp(action, "run") != 0 || system(name) != 0) {
            return 2;
        }
    }
    return 0;
}
