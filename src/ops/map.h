/* The map op: y = epilogue(scale x), in x's shape. It serves where no other op's kernel can take an epilogue in, and
 * saves only what the epilogue does. */
#pragma once
#include "ops/epilogue.h"

/* BEGIN PUBLIC */
/* Multiplies each element by `factor`. */
TK_API tk_tensor tk_scale(tk_context *tk, tk_tensor x, double factor);
/* Applies the activation to each element. A linear's option of that name does the same without a separate pass. */
TK_API tk_tensor tk_activate(tk_context *tk, tk_tensor x, tk_activation activation);
/* In training, zeroes each element with this probability and scales the rest up. The mask depends only on the seed,
 * the iteration, the full name and the element's coordinates, so give each dropout a name of its own. */
TK_API tk_tensor tk_dropout(tk_context *tk, const char *name, tk_tensor x, double probability);
/* END PUBLIC */

/* Runs an epilogue as an op of its own. Returns x itself if the epilogue is empty. */
TKI_API tki_value *tki_unfused_epilogue(tk_context *tk, const char *name, tki_value *x, tki_epilogue_desc epilogue);
/* epilogue(scale x) as a general op, whose result is wide if x is. */
TKI_API tki_value *tki_general_map(tk_context *tk, const char *name, tki_value *x, double scale,
                                   tki_epilogue_desc epilogue);
