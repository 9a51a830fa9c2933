/* Moving rows by a list of their numbers that the host has made. The embedding's two kernels do the work. None of this
 * records anything. */
#pragma once
#include "ops/operands.h"

enum { TKI_NO_ROW = -1 };

typedef struct tki_row_list {
    int64_t count;
    int32_t *host;         /* for the caller to fill; NULL on failure, and after the upload */
    const int32_t *device; /* after the upload, until the stack is unwound */
} tki_row_list;

/* A list that starts as all TKI_NO_ROW. It has to be uploaded, which frees its host memory. */
TKI_API tki_row_list tki_row_list_new(tk_context *tk, int64_t count);
TKI_API void tki_upload_row_list(tk_context *tk, tki_row_list *list);
/* That many entries of an uploaded list, from `first` on. */
TKI_API tki_row_list tki_part_of_list(tki_row_list list, int64_t first, int64_t count);

/* to[i, :] = from[list[i], :], or zeros for TKI_NO_ROW. Nothing runs if `to` is absent. */
TKI_API void tki_gather_rows(tk_context *tk, tki_view to, tki_view from, tki_row_list list, int64_t columns);
/* to[list[i], :] += from[i, :], in the order of the list. */
TKI_API void tki_add_to_rows(tk_context *tk, tki_view to, tki_view from, tki_row_list list, int64_t columns);
