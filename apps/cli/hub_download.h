/* Brings one file from the Hub into the cache. */
#pragma once
#include "hub_api.h"

/* Makes the file a part of the snapshot. It is downloaded unless its blob is there, or another process brings it first.
 * On failure it sets the job's problem. */
bool hub_download(hub_job *job, hub_snapshot snapshot, hub_file file);
