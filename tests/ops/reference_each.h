/* The reference backend's formulas. */
#pragma once
#include "device/formulas.h"

void plain_each(const tki_each_args *args);
