/* Writes and reads one rank's file of a checkpoint; see slices.h. */
#include "store/slices.h"

#include "base/system.h"
#include "params/fp8.h"

#include <float.h>
#include <stdio.h>

enum { TKI_SLICE_CHUNK = 1 << 18 }; /* elements that move at a time */
enum { TKI_STORED_BYTES = 4 };      /* Everything is stored as fp32. */

/* The key of the metadata that holds tki_rank_coordinates. */
#define TKI_COORDINATES_KEY "seat"
#define TKI_WEIGHTS_PREFIX "weights/"

/* ---- What a rank has, and what the file calls it ---- */

typedef struct tki_tensor_name {
    char text[2 * TKI_MAX_NAME];
} tki_tensor_name;

static tki_tensor_name tki_tensor_name_of(const char *prefix, const tki_param *param) {
    tki_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s%s", prefix, tki_saved_tensor_of(param).name);
    return name;
}

/* NULL if the parameter is updated by Adam, or if there is no optimizer. */
static const tk_rule *tki_saved_rule_of(tk_run run, int64_t index) {
    return run.optimizer ? run.optimizer->entries[index].rule : NULL;
}

/* "weights/NAME", "adam.m/NAME" and "adam.v/NAME" or, for the states of a rule, "RULE.0/NAME" and so on. */
static tki_tensor_name tki_slice_name(tk_run run, int64_t index, int slice) {
    const tki_param *param = &run.params->list[index];
    if (slice == TKI_MASTERS) return tki_tensor_name_of(TKI_WEIGHTS_PREFIX, param);
    const int state = slice - TKI_FIRST_STATE;
    const tk_rule *rule = tki_saved_rule_of(run, index);
    if (!rule) return tki_tensor_name_of(state == 0 ? "adam.m/" : "adam.v/", param);
    tki_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s.%d/%s", rule->name, state, tki_saved_tensor_of(param).name);
    return name;
}

static tki_tensor_name tki_own_state_name(tk_run run, int64_t index) {
    const tk_rule *rule = tki_saved_rule_of(run, index);
    tki_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s.own/%s", rule ? rule->name : "adam",
             tki_saved_tensor_of(&run.params->list[index]).name);
    return name;
}

static tki_tensor_name tki_fp8_records_name(const tki_param *param) { return tki_tensor_name_of("fp8/", param); }

tki_weights tki_slice_of(tk_run run, int64_t index, int slice) {
    const tki_param *param = &run.params->list[index];
    if (slice == TKI_MASTERS) return param->weights;
    tki_weights state = {NULL, NULL, TK_F32};
    if (run.optimizer && tki_is_trained(param))
        state.data = run.optimizer->entries[index].states[slice - TKI_FIRST_STATE];
    return state;
}

/* The state that a rule keeps in a shape of its own. Every rank saves its copy. The count is 0 if there is none. */
static tki_slice tki_own_state_of(tk_run run, int64_t index) {
    tki_slice slice = TK_ZERO;
    if (run.optimizer && tki_is_trained(&run.params->list[index])) {
        slice.from.data = run.optimizer->entries[index].own;
        slice.count = run.optimizer->entries[index].own_count;
    }
    return slice;
}

/* A rank's place in each group, such as "0/2 0/1 ...". A rule's own state cannot be resharded, so a file's is loaded
 * only by a rank with the same coordinates. */
static tki_tensor_name tki_rank_coordinates(const tki_mesh *mesh) {
    static const tk_group groups[] = {TK_GROUP_TENSOR, TK_GROUP_CONTEXT, TK_GROUP_DATA,    TK_GROUP_EXPERT,
                                      TK_GROUP_SHARD,  TK_GROUP_REPLICA, TK_GROUP_PIPELINE};
    tki_tensor_name coordinates = TK_ZERO;
    for (int i = 0; i < TKI_COUNT(groups); i++) {
        const size_t used = strlen(coordinates.text);
        snprintf(coordinates.text + used, sizeof coordinates.text - used, "%s%d/%d", i ? " " : "",
                 mesh->places[groups[i]].rank, mesh->places[groups[i]].size);
    }
    return coordinates;
}

/* A weight has an FP8 record for each of TKI_SCALINGS: a scale, and then the history of the largest magnitudes. */
static int64_t tki_fp8_record_length(const tki_param *param) { return 1 + param->owner->fp8->desc.history; }

/* All ranks have the same FP8 records, so the first saves them. The count is 0 if there is nothing to save. */
static tki_slice tki_records_to_save(const tki_param *param) {
    tki_slice slice = TK_ZERO;
    slice.on_host = true;
    if (param->owner->object.tk->mesh.world.rank == 0) slice.from.data = tki_fp8_records(param);
    if (slice.from.data) slice.count = TKI_SCALINGS * tki_fp8_record_length(param);
    return slice;
}

/* ---- Where a slice lies in its parameter ---- */

/* Take the whole parameter as rows of `row` elements, take the runs from each row, and lay them all end to end. That is
 * a tensor rank's part. The slice is what follows element `first` of that part. */
typedef struct tki_slice_map {
    int64_t row, first;
    tk_range runs[TKI_MOST_PIECES];
    int run_count;
    int64_t taken; /* from each row, by all the runs */
} tki_slice_map;

static void tki_slice_map_add(tki_slice_map *map, int64_t first, int64_t count) {
    const tk_range run = {first, count};
    map->runs[map->run_count++] = run;
    map->taken += count;
}

static tki_slice_map tki_slice_map_of(const tki_param *param) {
    const tki_tensor_split *split = &param->split;
    tki_slice_map map = TK_ZERO;
    if (param->owner->wrapped) {
        map.row = tki_elements(tki_saved_tensor_of(param).shape) / param->place.rows;
        tki_slice_map_add(&map, param->place.first, param->count / param->place.rows);
        return map;
    }

    map.first = param->first;
    /* The experts in front of this rank's are whole rows, and its split would take as much of each as of its own. */
    if (param->expert) map.first += param->held.first / param->held.count * param->stored;
    if (!split->ranks) {
        map.row = param->info.count;
        tki_slice_map_add(&map, 0, map.row);
        return map;
    }

    int64_t inner = 1; /* the elements in one index of the split axis */
    for (int axis = split->axis + 1; axis < split->whole.rank; axis++) inner *= split->whole.size[axis];
    map.row = split->whole.size[split->axis] * inner;
    int64_t piece_start = 0;
    for (int i = 0; i < TKI_MOST_PIECES && split->pieces[i]; i++) {
        const int64_t start = split->rank * split->shares[i];
        const int64_t count = tki_min(split->shares[i], split->pieces[i] - start);
        tki_slice_map_add(&map, (piece_start + start) * inner, count * inner);
        piece_start += split->pieces[i];
    }
    return map;
}

/* The map is metadata of the file, under the name of the parameter's weights. It holds for the states too. */
static void tki_write_slice_map(tki_env *env, tki_safetensors_writer *writer, const tki_param *param) {
    const tki_slice_map map = tki_slice_map_of(param);
    tki_text text = TK_ZERO;
    tki_text_add(env, &text, "{\"row\": %lld, \"first\": %lld, \"runs\": [", (long long)map.row, (long long)map.first);
    for (int i = 0; i < map.run_count; i++)
        tki_text_add(env, &text, "%s[%lld, %lld]", i ? ", " : "", (long long)map.runs[i].first,
                     (long long)map.runs[i].count);
    tki_text_add(env, &text, "]}");
    if (!env->failed) tki_safetensors_note(env, writer, tki_tensor_name_of(TKI_WEIGHTS_PREFIX, param).text, text.bytes);
    tki_text_close(env, &text);
}

/* Returns false unless the runs are in order, do not overlap, and end within a row. */
static bool tki_read_slice_runs(tki_json list, tki_slice_map *map) {
    int64_t end = 0;
    for (tki_json run = tki_json_first(list); run.kind; tki_json_next(&run)) {
        tki_json number = tki_json_first(run);
        const int64_t first = tki_json_take_integer(&number);
        const int64_t count = tki_json_take_integer(&number);
        if (map->run_count == TKI_MOST_PIECES || first < end || count < 0 || first + count > map->row) return false;
        tki_slice_map_add(map, first, count);
        end = first + count;
    }
    return true;
}

/* The map of a stored slice of `count` elements. It sets an error unless all of them lie within the parameter. */
static tki_slice_map tki_read_slice_map(tki_json note, const tki_param *param, int64_t count) {
    tki_slice_map map = TK_ZERO;
    char *text = tki_json_string(note);
    if (!text) return map;
    const tki_json all = tki_json_parse(note.env, note.path, text, (int64_t)strlen(text));
    map.row = tki_json_integer(tki_json_get(all, "row"));
    map.first = tki_json_integer(tki_json_get(all, "first"));
    const int64_t whole_count = tki_elements(tki_saved_tensor_of(param).shape);
    const bool has_rows = map.row > 0 && whole_count % map.row == 0;
    const bool has_runs = has_rows && tki_read_slice_runs(tki_json_get(all, "runs"), &map);
    if (!has_runs || map.first < 0 || map.first + count > whole_count / map.row * map.taken)
        tki_fail_as(note.env, TK_ERROR_CONTENT, "%s: its slice of %s does not lie within that parameter", note.path,
                    param->info.name);
    tki_free(note.env, text);
    return map;
}

/* Where the slice's element `index` is in the whole parameter, and how many from there on are contiguous in both. */
static tk_range tki_place_in_whole(const tki_slice_map *map, int64_t index) {
    const int64_t row = (map->first + index) / map->taken;
    int64_t at = (map->first + index) % map->taken;
    const tk_range *run = map->runs;
    for (; at >= run->count; run++) at -= run->count;
    const tk_range whole = {row * map->row + run->first + at, run->count - at};
    return whole;
}

/* ---- Writing ---- */

static void tki_declare_vector(tki_env *env, tki_slices *slices, const char *name, tki_slice slice) {
    if (tki_safetensors_declare(env, &slices->writer, name, TK_F32, 1, &slice.count))
        slices->list[slices->count++] = slice;
}

/* Lists what the file will hold of one parameter. */
static void tki_declare_saved_param(tki_env *env, tki_slices *slices, tk_run run, int64_t index) {
    const tki_param *param = &run.params->list[index];
    const tki_slice records = tki_records_to_save(param);
    if (records.count) {
        const int64_t shape[2] = {TKI_SCALINGS, tki_fp8_record_length(param)};
        if (tki_safetensors_declare(env, &slices->writer, tki_fp8_records_name(param).text, TK_F32, 2, shape))
            slices->list[slices->count++] = records;
    }
    const tki_slice own = tki_own_state_of(run, index);
    if (own.count) tki_declare_vector(env, slices, tki_own_state_name(run, index).text, own);

    if (!tki_saves_slice(param) || !param->count) return; /* Another rank saves the same slice, or it is empty. */
    if (tki_is_left_to_base(param)) return;
    tki_write_slice_map(env, &slices->writer, param);
    for (int i = 0; i < TKI_SLICES_OF_PARAM; i++) {
        tki_slice slice = TK_ZERO;
        slice.from = tki_slice_of(run, index, i);
        slice.count = param->count;
        slice.is_weights = i == TKI_MASTERS;
        if (slice.from.type == TK_F16) { /* Its masters are whole floats, so nothing has to be joined. */
            const tki_weights masters = {slice.from.master, NULL, TK_F32};
            slice.from = masters;
        }
        if (slice.from.data) tki_declare_vector(env, slices, tki_slice_name(run, index, i).text, slice);
    }
}

void tki_slices_begin(tki_env *env, tki_slices *slices, const char *path, tk_run run) {
    const tk_params *params = run.params;
    tki_safetensors_create(env, &slices->writer, path);
    memset(&slices->receipt, 0, sizeof slices->receipt);
    slices->writer.file.checksum = &slices->receipt.sum;
    slices->device = params->object.tk->device;
    slices->count = 0;
    const int64_t most = (TKI_SLICES_OF_PARAM + 2) * params->count; /* with FP8 records and a rule's own state */
    slices->list = (tki_slice *)tki_alloc(env, most, sizeof(tki_slice), "a checkpoint's slices");
    if (run.optimizer && run.optimizer->rules)
        tki_safetensors_note(env, &slices->writer, TKI_COORDINATES_KEY,
                             tki_rank_coordinates(&params->object.tk->mesh).text);
    for (int64_t i = 0; i < params->count && !env->failed; i++) tki_declare_saved_param(env, slices, run, i);
}

/* Downloads some elements of a slice to 4 bytes each of host memory, and returns them there. */
static tki_weights tki_download_slice(tki_device *device, tki_weights from, int64_t count, void *to) {
    const int64_t bytes = count * tki_type_size(from.type);
    const tki_weights host = {to, from.master ? (char *)to + bytes : NULL, from.type};
    tki_download(device, host.data, from.data, bytes);
    tki_download(device, host.master, from.master, count * tki_master_size(from.type));
    return host;
}

static int64_t tki_elements_to_save(tk_run run) {
    const tk_params *params = run.params;
    int64_t count = 0;
    for (int64_t index = 0; index < params->count; index++) {
        const tki_param *param = &params->list[index];
        count += tki_records_to_save(param).count + tki_own_state_of(run, index).count;
        if (!tki_saves_slice(param) || tki_is_left_to_base(param)) continue;
        for (int i = 0; i < TKI_SLICES_OF_PARAM; i++)
            if (tki_slice_of(run, index, i).data) count += param->count;
    }
    return count;
}

void tki_slices_reserve(tk_context *tk, tki_slices *slices, tk_run run) {
    const int64_t bytes = TKI_STORED_BYTES * tki_elements_to_save(run);
    if (bytes <= slices->copy_bytes) return;
    tki_free(&tk->env, slices->copy);
    slices->copy = (char *)tki_alloc_raw(&tk->env, bytes, "the copy that a checkpoint is written from");
    slices->copy_bytes = slices->copy ? bytes : 0;
    if (!slices->copy) return;
    tki_prefer_huge_pages(slices->copy, bytes);
    memset(slices->copy, 0, (size_t)bytes); /* The system gives pages only when they are touched. */
}

void tki_slices_copy(tk_context *tk, tki_slices *slices) {
    char *to = slices->copy;
    for (int64_t i = 0; to && i < slices->count; i++) {
        tki_slice *slice = &slices->list[i];
        const int64_t bytes = TKI_STORED_BYTES * slice->count;
        if (slice->on_host) {
            memcpy(to, slice->from.data, (size_t)bytes);
            slice->from.data = to;
        } else {
            slice->from = tki_download_slice(tk->device, slice->from, slice->count, to);
        }
        to += bytes;
    }
    slices->device = NULL;
}

/* It tests the bits, because -Ofast lets the compiler assume that every number is finite. */
static int64_t tki_count_not_finite(const void *floats, int64_t count) {
    const uint32_t exponent = 0x7F800000;
    int64_t found = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, (const char *)floats + TKI_STORED_BYTES * i, sizeof bits);
        found += (bits & exponent) == exponent ? 1 : 0;
    }
    return found;
}

/* Appends a slice to the file as floats. `room` holds two chunks: one of those floats, and one for downloads. */
static void tki_write_slice(tki_env *env, tki_slices *slices, const tki_slice *slice, float *room) {
    for (int64_t done = 0; done < slice->count && !env->failed; done += TKI_SLICE_CHUNK) {
        const int64_t count = tki_min(TKI_SLICE_CHUNK, slice->count - done);
        tki_weights from = tki_weights_at(slice->from, done);
        if (slices->device && !slice->on_host) {
            from = tki_download_slice(slices->device, from, count, room + TKI_SLICE_CHUNK);
            if (!tki_adopt_error(env, slices->device->env)) return;
        }
        if (from.master) tki_weights_join(room, from, count);
        const void *floats = from.master ? room : from.data;
        if (slice->is_weights) slices->receipt.not_finite += tki_count_not_finite(floats, count);
        tki_safetensors_append(env, &slices->writer, floats, TKI_STORED_BYTES * count);
    }
}

bool tki_slices_write(tki_env *env, tki_slices *slices) {
    float *room = (float *)tki_alloc_raw(env, (int64_t)2 * TKI_SLICE_CHUNK * sizeof *room, "writing a checkpoint");
    for (int64_t i = 0; room && i < slices->count; i++) tki_write_slice(env, slices, &slices->list[i], room);
    tki_free(env, room);
    tki_free(env, slices->list);
    slices->list = NULL;
    slices->count = 0;
    return tki_safetensors_finish(env, &slices->writer);
}

/* ---- Reading ---- */

typedef struct tki_slice_reader {
    tk_context *tk;
    const tki_slice_request *request;
    tki_safetensors file;
    /* Three chunks: the file's floats, and the weights and the masters that they become. NULL if nothing is loaded. */
    float *room;
} tki_slice_reader;

/* Puts at most a chunk of floats on the device, in the type of `to`. */
static void tki_upload_floats(const tki_slice_reader *reader, tki_weights to, const float *floats, int64_t count) {
    float *const weights = reader->room + TKI_SLICE_CHUNK;
    float *const masters = weights + TKI_SLICE_CHUNK;
    const tki_weights host = {weights, to.master ? masters : NULL, to.type};
    tki_weights_split(host, floats, count);
    tki_upload(reader->tk->device, to.data, host.data, count * tki_type_size(to.type));
    tki_upload(reader->tk->device, to.master, host.master, count * tki_master_size(to.type));
}

/* Walks a stored slice in runs that are contiguous both there and in this rank's own slice, `to`. Loads those that are
 * this rank's, if the reader loads, and returns how many elements they have. */
static int64_t tki_load_slice(const tki_slice_reader *reader, const tki_stored *tensor, const tki_slice_map *map,
                              const tki_param *param, tki_weights to) {
    tk_context *tk = reader->tk;
    tk_range buffered = {0, 0}; /* the stored elements that are in the first chunk of `room` */
    int64_t found = 0;
    int64_t index = 0;
    while (index < tensor->count && map->taken && tk_ok(tk)) {
        const tk_range whole = tki_place_in_whole(map, index);
        const tk_range own = tki_find_saved_element(param, whole.first);
        const bool is_own = own.first >= 0;
        int64_t count = tki_min(tki_min(whole.count, own.count), tensor->count - index);
        if (is_own && reader->room) {
            if (index >= buffered.first + buffered.count) {
                buffered.first = index;
                buffered.count = tki_min(tensor->count - index, TKI_SLICE_CHUNK);
                if (!tki_safetensors_read(&tk->env, &reader->file, tensor, index, buffered.count, reader->room)) break;
            }
            const int64_t skipped = index - buffered.first;
            count = tki_min(count, buffered.count - skipped);
            tki_upload_floats(reader, tki_weights_at(to, own.first), reader->room + skipped, count);
        }
        if (is_own) found += count;
        index += count;
    }
    return found;
}

/* The weights and states of the parameter whose map is `note`. */
static void tki_load_param_slices(const tki_slice_reader *reader, tki_json note, const tki_param *param,
                                  int64_t *found) {
    const int64_t index = param - reader->request->run.params->list;
    for (int i = 0; i < TKI_SLICES_OF_PARAM; i++) {
        const tki_stored *tensor =
            tki_safetensors_find(&reader->file, tki_slice_name(reader->request->run, index, i).text);
        const tki_weights to = tki_slice_of(reader->request->run, index, i);
        if (!tensor || !to.data) continue;
        const tki_slice_map map = tki_read_slice_map(note, param, tensor->count);
        found[index * TKI_SLICES_OF_PARAM + i] += tki_load_slice(reader, tensor, &map, param, to);
    }
}

/* Gradients grow with the loss scale. So do their recorded magnitudes, while the scale that fits them shrinks. */
static void tki_rescale_gradient_record(float *record, int64_t length, double growth) {
    record[0] = (float)fmin(record[0] / growth, FLT_MAX);
    for (int64_t i = 1; i < length; i++) record[i] = (float)fmin(record[i] * growth, FLT_MAX);
}

/* A longer history is truncated, and a shorter one goes on with zeros. */
static void tki_load_records(const tki_safetensors *file, const tki_param *param, double growth) {
    tki_env *env = &param->owner->object.tk->env;
    float *records = tki_fp8_records(param);
    if (!records) return;
    const tki_stored *tensor = tki_safetensors_find(file, tki_fp8_records_name(param).text);
    if (!tensor) return;
    const int64_t length = tki_fp8_record_length(param);
    const int64_t saved_length = tensor->count / TKI_SCALINGS;
    for (int i = 0; i < TKI_SCALINGS && !env->failed; i++) {
        float *record = records + i * length;
        memset(record, 0, (size_t)length * sizeof *record);
        if (!tki_safetensors_read(env, file, tensor, i * saved_length, tki_min(saved_length, length), record)) return;
        if (!tki_is_positive(record[0]))
            tki_fail_as(env, TK_ERROR_CONTENT, "%s: %s has a scale of %g", file->file.path, tensor->name,
                        (double)record[0]);
        if (i == TKI_OF_GRADIENT) tki_rescale_gradient_record(record, length, growth);
    }
}

/* A stored state of another size is left out, and the rule starts again from zeros. */
static void tki_load_own_state(const tki_slice_reader *reader, int64_t index) {
    tk_context *tk = reader->tk;
    const tki_slice own = tki_own_state_of(reader->request->run, index);
    const tki_stored *tensor =
        tki_safetensors_find(&reader->file, tki_own_state_name(reader->request->run, index).text);
    if (!tensor || tensor->count != own.count) return;
    for (int64_t done = 0; done < own.count; done += TKI_SLICE_CHUNK) {
        const int64_t count = tki_min(TKI_SLICE_CHUNK, own.count - done);
        if (!tki_safetensors_read(&tk->env, &reader->file, tensor, done, count, reader->room)) return;
        tki_upload(tk->device, (float *)own.from.data + done, reader->room, count * TKI_STORED_BYTES);
    }
}

/* Acts on one entry of the file's metadata, which is a slice's map or the coordinates of the rank that wrote it. */
static void tki_read_slices_note(const tki_slice_reader *reader, tki_json note, int64_t *found) {
    const tk_params *params = reader->request->run.params;
    char *key = tki_json_string(tki_json_key(note));
    if (!key) return;
    if (tki_starts_with(key, TKI_WEIGHTS_PREFIX)) {
        const int64_t index = tki_find_saved_tensor(params, key + strlen(TKI_WEIGHTS_PREFIX));
        const tki_param *param = index < 0 ? NULL : tki_saved_tensor_at(params, index).own;
        if (param && tki_is_requested(reader->request, param)) tki_load_param_slices(reader, note, param, found);
    } else if (reader->room && strcmp(key, TKI_COORDINATES_KEY) == 0) {
        const bool same_coordinates = tki_json_is(note, tki_rank_coordinates(&reader->tk->mesh).text);
        for (int64_t i = 0; same_coordinates && i < params->count; i++) tki_load_own_state(reader, i);
    }
    tki_free(&reader->tk->env, key);
}

void tki_slices_read(const char *path, const tki_slice_request *request, int64_t *found) {
    const tk_params *params = request->run.params;
    tki_env *env = &params->object.tk->env;
    tki_slice_reader reader = TK_ZERO;
    reader.tk = params->object.tk;
    reader.request = request;
    tki_safetensors_open(env, &reader.file, path);
    if (request->load)
        reader.room = (float *)tki_alloc_raw(env, (int64_t)3 * TKI_SLICE_CHUNK * sizeof(float), "reading a checkpoint");
    for (tki_json note = tki_json_first(reader.file.metadata); note.kind; tki_json_next(&note))
        tki_read_slices_note(&reader, note, found);
    if (request->load && tki_continues_training(request->run))
        for (int64_t i = 0; i < params->count; i++) tki_load_records(&reader.file, &params->list[i], request->growth);
    tki_free(env, reader.room);
    tki_safetensors_close(env, &reader.file);
}
