/* Maps our parameters to the tensors of a Hugging Face folder, for import and export alike.
 *
 * One parameter may be several of their tensors: we fuse q, k and v, fuse the two halves of a gated MLP, and stack the
 * experts. Each such tensor is a contiguous part of the parameter, though the file may order its elements differently.
 * The names and the orders come from the caller's list, if the model has one, and otherwise from the family's row in
 * model/families.c. */
#pragma once
#include "model/gpt.h"

/* BEGIN PUBLIC */
/* What a Hugging Face folder calls one of your layers, or one parameter. */
typedef struct tk_hf_name {
    /* Such as "block.#.up". A # stands for any number, and goes into `theirs` in the same order. A layer's parameters
     * keep their endings, such as ".weight". */
    const char *ours;
    /* Such as "model.layers.#.mlp.up_proj". If the folder has the rows in several tensors, give a name for each. */
    const char *theirs[3];
    int64_t rows[3]; /* of each of those; default: equal shares */
    bool transposed; /* The folder has its matrices as [in, out]. */
    /* A norm's gain is this plus what the folder has. The default is the family's, which is 1 for Gemma. */
    double gain_offset;
} tk_hf_name;

typedef struct tk_hf_names {
    const tk_hf_name *names; /* The first that fits a parameter counts. Those of a model's family come after them. */
    int64_t count;
    /* The text of the config.json to save. A model that tk_gpt did not make needs it, and any other gets its family's
     * without it. */
    const char *config;
} tk_hf_names;

/* Lets tk_hf_load, tk_hf_load_some and tk_hf_save take a model of your own, or one with a block of your own. By calling
 * it, you vouch that the class which the config names computes what your code does. `names` and all that it points to
 * have to outlive the model. With no config of yours, tk_hf_save checks that the tensors are just the family's. */
TK_API void tk_hf_set_names(tk_model *model, const tk_hf_names *names);
/* END PUBLIC */

enum { TKI_HF_PIECE = 1 << 18 }; /* elements that are copied at a time */

/* Which of a model's parameters to walk. All zero is all of them. LoRA's are always left out. */
typedef struct tki_hf_choice {
    const char *pattern; /* Only those that match. */
    bool standard_only;  /* Only those that have a name in transformers. Otherwise any other is an error. */
    const bool *wanted;  /* Only those for which this is set, in the order of the model's list. */
} tki_hf_choice;

/* A tensor of the file, and an iterator over all of them. Start with all zero but the choice, and call tki_hf_next. */
typedef struct tki_hf_tensor {
    char name[2 * TKI_MAX_NAME];
    tk_shape shape;       /* as the file has it */
    const char *param;    /* the name of the parameter that it is a part of */
    int64_t first, count; /* its elements in that parameter */
    bool transposed;      /* The file has it as [in, out]. */
    bool of_vocabulary;   /* It is all of a parameter that has a row for each token. */
    float offset;         /* The parameter is this plus what the file has. */
    int64_t heads; /* Unless this is 0, the file has q, k and v of the first head, then of the second, and so on. */
    tki_hf_choice choice;
    int64_t next_param, next_part;
} tki_hf_tensor;

/* Moves on to the model's next tensor. Returns false after the last, or after an error. If `bare`, names lack the
 * family's prefix, such as "model.". */
TKI_API bool tki_hf_next(tk_model *model, bool bare, tki_hf_tensor *tensor);
/* Whether the tensor that the walk has come to is the last of its parameter. */
static inline bool tki_hf_ends_param(const tki_hf_tensor *tensor) { return tensor->next_part == 0; }
/* The number of names in a list of `theirs`. */
TKI_API int tki_hf_part_count(const char *const *theirs);
/* The elements to copy next, from the file's element `at` on, as a range of the parameter. A transposed tensor is
 * copied whole. */
TKI_API tk_range tki_hf_run(const tki_hf_tensor *tensor, int64_t at);
/* Room for twice the longest run of a walk that starts at `start`, for the caller to free. */
TKI_API float *tki_hf_buffer(tk_model *model, const tki_hf_tensor *start);
/* Transposes buffer[rows, columns] into the memory that follows it, and returns that. */
TKI_API float *tki_transposed_copy(float *buffer, int64_t rows, int64_t columns);
/* A lone context on the shape-only backend, for the caller to close. A model in it shows its tensors at no cost. */
TKI_API tk_context *tki_open_shapes_beside(const tk_context *tk);
/* Sets an error that names `call`, unless the model's tensors have names and a folder is given. */
TKI_API bool tki_hf_check_model(tk_model *model, const char *call, const char *folder);
