/* What the fuzz targets share. A target is a function of the input that ends the process if something is wrong. */
#pragma once
#ifndef JOINED_HEADER /* which the trainer's targets include instead */
#include "data/source.h"
#endif

#define REQUIRE(condition) require((condition), __FILE__ ": not true: " #condition)
void require(bool holds, const char *message);

/* Writes the input as files of the current folder, which holds no others. A line "==> NAME <==" begins each, as
 * `tail -n +1 FILE...` prints them. One named *.gz is packed first, so that its CRC is right. */
void unpack(tk_bytes input);

/* `tk` has one thread and little memory. It is closed after the target, and must then have freed everything. */
typedef void fuzz_target(tk_context *tk, tk_bytes input);
fuzz_target fuzz_json, fuzz_safetensors, fuzz_data, fuzz_cache, fuzz_tokenizer, fuzz_model, fuzz_checkpoint, fuzz_arrow,
    fuzz_config, fuzz_flags, fuzz_rows, fuzz_adapter, fuzz_pattern, fuzz_template;

/* Loads the dataset and checks its first batches. */
void read_batches(tk_context *tk, const tk_dataset *dataset);
void read_decoded_batches(tk_context *tk, const tk_dataset *dataset, const tk_file_decoder *decoder);
