# libzstd for .zst files, and DuckDB for Parquet, CSV and TSV, each if a program can be linked with it. `ZSTD=` and
# `DUCKDB=` leave them out.
ifeq ($(origin ZSTD),undefined)
ZSTD := $(shell echo 'int main(void) { return !ZSTD_versionNumber(); }' | \
	$(CC) $(CPPFLAGS) -include zstd.h -x c - -o /dev/null $(LDFLAGS) -lzstd 2>/dev/null && echo -lzstd)
endif

# The folder with include/duckdb.h and lib/libduckdb.so, unless they are where the compiler looks anyway.
DUCKDB_PREFIX ?= $(if $(wildcard $(CONDA_PREFIX)/include/duckdb.h),$(CONDA_PREFIX))
DUCKDB_INCLUDE := $(if $(DUCKDB_PREFIX),-idirafter $(DUCKDB_PREFIX)/include)
DUCKDB_LINK := -lduckdb
ifneq ($(DUCKDB_PREFIX),)
DUCKDB_LINK := $(firstword $(wildcard $(addprefix $(DUCKDB_PREFIX)/lib/libduckdb.,so dylib)) -lduckdb) \
	-Wl,-rpath,$(abspath $(DUCKDB_PREFIX))/lib
endif
ifeq ($(origin DUCKDB),undefined)
DUCKDB := $(shell echo 'int main(void) { return !duckdb_library_version(); }' | $(CC) $(CPPFLAGS) $(DUCKDB_INCLUDE) \
	-include duckdb.h -x c - -x none -o /dev/null $(LDFLAGS) $(DUCKDB_LINK) 2>/dev/null && echo $(DUCKDB_LINK))
endif

# The decoders are compiled again when a library has been installed or removed.
FORMAT_FLAGS := $(if $(ZSTD),-DTRAINKIT_ZSTD) $(if $(DUCKDB),-DTRAINKIT_DUCKDB $(DUCKDB_INCLUDE))
$(BUILD)/format-flags: always
	@mkdir -p $(@D)
	@echo "$(FORMAT_FLAGS)" | cmp -s - $@ || echo "$(FORMAT_FLAGS)" > $@

$(filter $(BUILD)/objects/apps/formats/%,$(TRAINER)): $(BUILD)/format-flags
$(BUILD)/objects/apps/formats/%.o: COMPILE += $(FORMAT_FLAGS)
