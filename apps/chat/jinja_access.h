/* Attributes, subscripts and slices, as Jinja's sandbox gives them. What is not there is undefined, but looking into an
 * undefined value is an error. */
#pragma once
#include "jinja_value.h"

/* owner.name, which is a method if there is one of that name, and otherwise an item. */
jinja_value jinja_get_attribute(jinja_run *run, jinja_value owner, jinja_value name);
/* The same for a name that is known to be no method's. */
jinja_value jinja_get_field(jinja_run *run, jinja_value owner, jinja_value name);
/* owner[key], which is an item if there is one, and otherwise a method. */
jinja_value jinja_get_item(jinja_run *run, jinja_value owner, jinja_value key);
/* owner[start:stop:step]. Each of the three may be none. */
jinja_value jinja_get_slice(jinja_run *run, jinja_value owner, jinja_value start, jinja_value stop, jinja_value step);
