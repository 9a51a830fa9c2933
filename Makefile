CFLAGS ?= -O2
WARNINGS ?= -Wall -Wextra -pedantic
BUILD ?= build
# The folder whose trainkit.h and trainkit_cuda.cuh the programs are built from, such as a copy that you have edited.
HEADERS ?= .
# The text that `make run` trains on.
DATA ?= trainkit.h
# test-unit and test-programs run only the tests whose file or name contains one of these words.
ONLY ?=
PROGRAMS_ONLY ?= $(ONLY)
# The files of unit tests to build, without their _test.c.
SUITES ?= *
# Goes in front of the unit tests: an emulator, for example.
RUN ?=
# For the benchmarks and `make gpu-check`: a Python that has PyTorch, and shapes as layers,width,heads,vocab,context,batch.
PYTHON ?= python3
SHAPES ?=
# For `make test-reference`, which needs transformers too: an optional folder of real files, as its scripts describe.
REAL_DATA ?=
# A BLAS for the CPU's fp32 products, such as -lopenblas.
CBLAS ?=
# If it is set, the programs get the library from the unit tests' objects, and the joined header is not compiled again.
FROM_MODULES ?=
# How many commands `make`, `make run`, `make test` and `make install` run at once. GNU make 4.2 needs -j for it.
CORES := $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN 2>/dev/null || echo 1)

# Several goals, as in `make clean all`, keep their order. A make that another has started shares that one's jobs.
ifeq ($(MAKELEVEL),0)
ifeq ($(filter-out all run test install,$(firstword $(MAKECMDGOALS)))$(word 2,$(MAKECMDGOALS)),)
MAKEFLAGS += -j$(CORES)
endif
endif

COMPILE = $(CC) -std=c11 $(WARNINGS) $(CPPFLAGS) $(if $(CBLAS),-DTRAINKIT_CBLAS) $(CFLAGS) -pthread
LIBRARIES = $(LDFLAGS) $(CBLAS) -lm -ldl -pthread
# The optional libraries of the programs, which the files in tools/ look for.
TRAINER_LIBRARIES = $(YAML) $(CURL) $(ZSTD) $(DUCKDB)

# What depends on these is rebuilt when a header changes, and when HEADERS names another folder.
C_HEADER := $(HEADERS)/trainkit.h $(BUILD)/headers-folder
BOTH_HEADERS := $(C_HEADER) $(HEADERS)/trainkit_cuda.cuh
INCLUDES := -I$(HEADERS) -I.

SOURCES := $(wildcard src/*/*.c)
TRAINER := $(patsubst %.c,$(BUILD)/objects/%.o,$(wildcard apps/train/*.c apps/chat/*.c apps/formats/*.c apps/cli/*.c) \
	$(addprefix examples/research/,sparse_attention.c gmlp.c onebit_adam.c))
TOKENIZE := $(patsubst %.c,$(BUILD)/objects/%.o,$(wildcard apps/tokenize/*.c apps/formats/*.c) apps/train/paths.c \
	$(addprefix apps/cli/,arena.c flags.c help.c json.c trainkit.c))
UNIT_HARNESS := $(SOURCES) $(filter-out %_test.c,$(wildcard tests/unit/*.c tests/ops/*.c tests/ranks/*.c))
UNIT := $(patsubst %.c,$(BUILD)/objects/%.o,$(UNIT_HARNESS) $(wildcard $(SUITES:%=tests/unit/%_test.c) $(SUITES:%=tests/ranks/%_test.c)))
EXAMPLES := $(patsubst examples/%.c,$(BUILD)/%,$(wildcard examples/*.c))
APPS := $(addprefix $(BUILD)/,generate tokenize export)

UNIT_TESTS = $(RUN) $(BUILD)/unit_tests
PROGRAM_TESTS = BUILD="$(BUILD)" CC="$(CC)" CFLAGS="$(CFLAGS)" sh tests/programs/run.sh

.PHONY: all run test test-unit test-programs test-reference test-large bench bench-ranks bench-checkpoint clean always
.DELETE_ON_ERROR:

all: $(BUILD)/train $(APPS) $(EXAMPLES)

run: $(BUILD)/train
	$(BUILD)/train --training_dir "$(DATA)" --model_type nanochat --optimizer muon \
		--num_layers 2 --hidden_width 64 --num_heads 2 --max_steps 1500 --logging_freq 100 --sample_tokens 400

# The programs' tests run beside the others, whose output waits in the pipe until they have ended.
test: $(BUILD)/train $(BUILD)/unit_tests $(APPS) $(EXAMPLES)
	@{ $(UNIT_TESTS); echo "suite ended with $$?"; $(CUDA_SUITE); echo "suite ended with $$?"; } | \
		{ $(PROGRAM_TESTS) </dev/null; echo "suite ended with $$?"; cat; } | awk -f tools/total.awk

test-unit: $(BUILD)/unit_tests
	@$(UNIT_TESTS) $(ONLY)

test-programs: $(BUILD)/train $(APPS) $(EXAMPLES)
	@$(PROGRAM_TESTS) $(PROGRAMS_ONLY)

# The same examples, but each of their passes leaves its batch, weights and gradients in a file.
RECORDED := $(addprefix $(BUILD)/recorded_,dpo grpo distill reward_model)
$(RECORDED): $(BUILD)/recorded_%: examples/%.c examples/post_training.h $(BUILD)/objects/tests/reference/record_passes.o \
		$(BUILD)/objects/apps/cli/trainkit.o
	$(COMPILE) $(INCLUDES) -Dtk_forward_backward=recorded_forward_backward $(filter-out %.h,$^) -o $@ $(LIBRARIES)
-include $(BUILD)/objects/tests/reference/record_passes.d

$(BUILD)/generate_batch: tests/reference/generate_batch.c $(BUILD)/objects/apps/cli/trainkit.o
	$(COMPILE) $(INCLUDES) $^ -o $@ $(LIBRARIES)

test-reference: $(BUILD)/train $(APPS) $(EXAMPLES) $(RECORDED) $(BUILD)/generate_batch
	@{ $(PYTHON) -B tests/reference/check_tokenizers.py $(BUILD) $(addsuffix /tokenizers,$(REAL_DATA)); \
		echo "suite ended with $$?"; \
		for part in trained_tokenizers patterns hub templates adapters; do \
			$(PYTHON) -B tests/reference/check_$$part.py $(BUILD); echo "suite ended with $$?"; \
		done; \
		for part in datasets runs chat; do \
			$(PYTHON) -B tests/reference/check_$$part.py $(BUILD) $(REAL_DATA); echo "suite ended with $$?"; \
		done; \
		$(PYTHON) -B tests/reference/together.py models,families,fp8,research,post_training,sequences \
			$(BUILD) $(REAL_DATA) || echo "suite ended with $$?"; \
		for version in "" 4; do \
			$(PYTHON) -B tests/reference/check_exports.py $(BUILD) $$version; echo "suite ended with $$?"; \
		done; } | awk -f tools/total.awk

test-large: $(BUILD)/large_tests
	@$< $(ONLY)

bench: $(BUILD)/train $(BUILD)/bench
	$(PYTHON) bench/step.py --build $(BUILD) $(SHAPES)

bench-ranks: $(BUILD)/train
	$(PYTHON) bench/ranks.py --build $(BUILD) $(SHAPES)

bench-checkpoint: $(BUILD)/train
	$(PYTHON) bench/checkpoint.py --build $(BUILD) $(SHAPES)

clean:
	rm -rf $(BUILD)

trainkit.h: $(wildcard src/*.txt src/*/*.[ch] src/*/*/*.inc) tools/join.awk LICENSE
trainkit_cuda.cuh: $(wildcard src/*.txt src/cuda/*) tools/join.awk LICENSE
# The check of the layout comes first, since a module that is not listed would be left out in silence.
trainkit.h trainkit_cuda.cuh:
	@awk -f tools/layout.awk src/modules.txt $(wildcard src/*/*.[ch] src/*/*.cu src/*/*.cuh src/*/*/*.inc)
	awk -v header=$@ -f tools/join.awk src/modules.txt > $@.new && mv $@.new $@

$(BUILD)/headers-folder: always
	@mkdir -p $(@D)
	@echo "$(abspath $(HEADERS))" | cmp -s - $@ || echo "$(abspath $(HEADERS))" > $@

include tools/mpi.mk

# The programs use the joined header, as its users do. The unit tests link the modules, each compiled alone.
$(BUILD)/train: $(call with_mpi,$(TRAINER))
	$(COMPILE) $^ -o $@ $(MPI_LIBRARIES) $(TRAINER_LIBRARIES) $(LIBRARIES)

$(BUILD)/unit_tests: $(UNIT)
	$(COMPILE) $^ -o $@ $(LIBRARIES)

$(BUILD)/large_tests: $(patsubst %.c,$(BUILD)/objects/%.o,$(SOURCES) tests/unit/check.c tests/unit/models.c tests/large/large_test.c)
	$(COMPILE) $^ -o $@ $(LIBRARIES)

# The examples share one compiled copy of the header.
$(EXAMPLES): $(BUILD)/%: examples/%.c examples/post_training.h $(call with_mpi,$(BUILD)/objects/apps/cli/trainkit.o)
	$(COMPILE) $(INCLUDES) $(filter-out %.h,$^) -o $@ $(MPI_LIBRARIES) $(LIBRARIES)

$(BUILD)/tokenize: $(call with_mpi,$(TOKENIZE))
	$(COMPILE) $^ -o $@ $(MPI_LIBRARIES) $(ZSTD) $(DUCKDB) $(LIBRARIES)

$(BUILD)/generate $(BUILD)/export: $(BUILD)/%: apps/%.c $(call with_mpi,$(BUILD)/objects/apps/cli/trainkit.o)
	$(COMPILE) $(INCLUDES) $^ -o $@ $(MPI_LIBRARIES) $(APP_LIBRARIES) $(LIBRARIES)

$(BUILD)/generate $(BUILD)/export: $(patsubst %,$(BUILD)/objects/apps/cli/%.o,arena base_model flags help json stored_model text)
$(BUILD)/generate: $(BUILD)/objects/apps/cli/gpu.o $(filter $(BUILD)/objects/apps/chat/%,$(TRAINER))

$(TRAINER) $(TOKENIZE) $(call with_mpi,$(TRAINER)): $(C_HEADER)

ifneq ($(FROM_MODULES),)
$(call with_mpi,$(BUILD)/objects/apps/cli/trainkit.o): $(call with_mpi,$(SOURCES:%.c=$(BUILD)/objects/%.o))
	@mkdir -p $(@D)
	$(CC) -r -nostdlib $(filter %.o,$^) -o $@
endif

$(BUILD)/objects/%.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) $(INCLUDES) -Isrc -Itests -MMD -MP -c $< -o $@

include tools/formats.mk tools/cuda.mk tools/bench.mk tools/research.mk tools/chat.mk tools/fuzz.mk
include tools/zlib.mk tools/yaml.mk tools/curl.mk tools/install.mk
$(BUILD)/generate $(BUILD)/export: $(HUB_OBJECTS)
$(BUILD)/generate $(BUILD)/export: APP_LIBRARIES = $(CURL)
override CUDA_LIBRARIES += $(CBLAS)
EMULATOR_LIBRARIES += $(CBLAS)
all: $(if $(NVCC),cuda)
test: $(CUDA_SUITE_PROGRAM)

-include $(UNIT:.o=.d) $(TRAINER:.o=.d) $(TOKENIZE:.o=.d) $(BUILD)/objects/tests/large/large_test.d
