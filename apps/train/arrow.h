/* Serves the folders that save_to_disk of Hugging Face's `datasets` writes, and their Arrow files, as a dataset with a
 * callback. Below this, arrow_rows makes a record of a row, arrow_values reads a row's values, arrow_file reads a
 * file's schema and batches, and arrow_reader checks every read. */
#pragma once
#include "trainkit.h"

#define NO_CHATS_IN_ARROW "conversations are not read from Arrow files; save them with to_parquet or to_json"

typedef struct arrow arrow;

/* Whether the path is such a folder, a folder of them, or a file or a pattern that ends in .arrow. */
bool is_arrow(const char *path);
/* Whether this is a folder of splits whose dataset_dict.json lists that one. */
bool has_arrow_split(const char *folder, const char *split);
/* Opens the files of dataset->path, which has to last, and fills in the callback. Of a folder of splits it takes train
 * or, for validation, validation or else test. The columns are chosen as JSONL's keys are. Close the result, also after
 * an error. */
arrow *open_arrow(tk_context *tk, tk_dataset *dataset, bool is_validation);
/* Opens a dataset for training, and leaves out the files of `count` others by the rules of tk_loader_desc.held_out.
 * Entries that are NULL are passed over. */
arrow *open_arrow_without(tk_context *tk, tk_dataset *dataset, arrow *const *held_out, int64_t count);
/* How many files open_arrow_without has left out; 0 for NULL. */
int64_t arrow_files_held_out(const arrow *a);
/* Call this only after the loader that reads it has been freed. */
void close_arrow(arrow *a);
