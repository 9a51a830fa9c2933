/* The release that the implementation was compiled from. */
#pragma once
#include "base/api.h"

/* BEGIN PUBLIC */
/* The TK_VERSION that the implementation was compiled with. The text is never freed. Option structs grow from one
 * release to the next, so a program that loads a shared library should go on only if this equals the version that its
 * own declarations came from. */
TK_API const char *tk_version(void);
/* END PUBLIC */
