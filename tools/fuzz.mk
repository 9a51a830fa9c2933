# libFuzzer on every reader of files and flags. It needs clang with its sanitizers, zlib and libyaml.
FUZZ_CC ?= clang
# For each target. FUZZ_TARGETS chooses among those of tests/fuzz/main.c.
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?=
# -O1 pays in a long run. The build is most of a short one.
FUZZ_CFLAGS ?= -O0

FUZZ_READERS := $(wildcard src/format/*.c src/text/*.c src/data/*.c src/store/*.c tests/fuzz/*.c) \
	$(patsubst %,src/base/%.c,env file names utf8) \
	$(patsubst %,apps/train/%.c,arrow arrow_file arrow_flatbuffer arrow_reader arrow_rows arrow_values neox_keys) \
	$(patsubst %,apps/train/%.c,attention_config data entries hostfile layers layout model neox options \
		sparsity) \
	$(patsubst %,apps/train/%.c,destination inherit paths settings start) apps/cli/flags.c apps/cli/help.c \
	$(wildcard apps/chat/*.c) apps/cli/json.c apps/formats/json_array.c apps/formats/csv_header.c
# The fuzzer has its own version of what is left out.
FUZZ_SOURCES := $(filter-out src/base/checksum.c apps/cli/gpu.c apps/cli/trainkit.c apps/train/main.c, \
	$(SOURCES) $(TRAINER:$(BUILD)/objects/%.o=%.c) $(wildcard tests/fuzz/*.c))
FUZZ_OBJECTS := $(FUZZ_SOURCES:%.c=$(BUILD)/fuzz/%.o)
FUZZ_SANITIZERS = -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all

.PHONY: fuzz test-fuzz

fuzz: $(BUILD)/fuzz/fuzzer
	@sh tests/fuzz/run.sh $< $(FUZZ_SECONDS) $(FUZZ_TARGETS)

test-fuzz: $(BUILD)/fuzz/fuzzer
	@sh tests/fuzz/run.sh $< 0 $(FUZZ_TARGETS)

$(BUILD)/fuzz/fuzzer: $(FUZZ_OBJECTS)
	$(FUZZ_CC) $(FUZZ_SANITIZERS) $^ -o $@ -lyaml -lz -lm -ldl -pthread

# Only the readers are instrumented.
$(FUZZ_READERS:%.c=$(BUILD)/fuzz/%.o): FUZZ_FLAGS = $(FUZZ_SANITIZERS) -g1 -Dmmap=fuzz_mmap -Dmunmap=fuzz_munmap
# Tracing the comparisons of its search for the nearest name would take most of the time.
$(BUILD)/fuzz/apps/cli/flags.o: FUZZ_FLAGS += -fno-sanitize-coverage=trace-cmp
$(BUILD)/fuzz/apps/%.o: FUZZ_EXIT = -Dexit=fuzz_exit
$(filter $(BUILD)/fuzz/apps/% $(BUILD)/fuzz/examples/% %/trainer.o %/template.o %/rows.o,$(FUZZ_OBJECTS)): trainkit.h

$(BUILD)/fuzz/%.o: %.c
	@mkdir -p $(@D)
	$(FUZZ_CC) -std=c11 $(WARNINGS) $(FUZZ_CFLAGS) -DTRAINKIT_ZLIB -DTRAINKIT_YAML $(FUZZ_FLAGS) $(FUZZ_EXIT) \
		-pthread -I. -Isrc -MMD -MP -c $< -o $@

-include $(FUZZ_OBJECTS:.o=.d)
