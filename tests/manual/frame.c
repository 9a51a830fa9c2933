/* Surrounds a C sample of the manual that is not a whole program. Its functions are in functions.inc, and its
 * statements in statements.inc, which may use what is declared here or declare it again. */
#include "trainkit.h"

#include <stdio.h>

#include "functions.inc"

int main(void) {
    tk_context *tk = tk_open((tk_context_desc){.threads = 1});
    tk_model *model = tk_gpt(tk, tk_gpt_preset(TK_LLAMA, 1, 8, 1, 256));
    tk_loader *data = tk_load(tk, (tk_loader_desc){.path = "input.txt", .batch = 1, .length = 4});
    tk_optimizer *adamw = tk_adam(tk_params_of(model), tk_adamw_defaults());
    const tk_schedule lr = {.peak = 1e-3, .steps = 2};
    const int32_t generated[] = {70, 71};
    const int count = 2;
    const int64_t bytes = 1 << 20;
    int sets = 0;
    (void)data, (void)adamw;
    {
#include "statements.inc"
        if (!tk_ok(tk)) return fputs(tk_error(tk), stderr), 1;
    }
    return tk_close(tk);
}
