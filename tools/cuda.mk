# All that needs the CUDA toolkit. The Makefile includes this.
NVCC ?= $(shell command -v nvcc)
NO_NVCC = nvcc was not found: install the CUDA toolkit, or set NVCC

# An nvcc that is too old counts as none, so that the CPU programs are still built.
NVCC_RELEASE := $(if $(NVCC),$(shell $(NVCC) --version 2>/dev/null | sed -n 's/.* release \([0-9.]*\),.*/\1/p'))
ifneq ($(filter 7.% 8.% 9.% 10.% 11.%,$(NVCC_RELEASE)),)
NO_NVCC := $(NVCC) is of CUDA $(NVCC_RELEASE), and the CUDA backend needs 12.0 or later: set NVCC to a newer one
override NVCC :=
.PHONY: say-why-no-cuda
all install: say-why-no-cuda
say-why-no-cuda:
	@echo "CUDA is left out. $(NO_NVCC)" >&2
endif

CUDA_HOME ?= $(if $(NVCC),$(abspath $(dir $(realpath $(NVCC)))..),/usr/local/cuda)
# NVIDIA's installer calls this folder lib64, and conda calls it lib.
CUDA_LIB = $(CUDA_HOME)/$(if $(wildcard $(CUDA_HOME)/lib/libcublasLt.so),lib,lib64)
# Machine code for these, and PTX of the last for newer GPUs. 90a is Hopper with the instructions that only it has.
# The default is worked out once, and only if it is needed, because nvidia-smi can take seconds.
CUDA_ARCHS_FILE = $(BUILD)/cuda-archs
DEFAULT_ARCHS = $(if $(NVCC),$(shell sh tools/cuda-archs.sh "$(NVCC)" default $$(cat $(CUDA_ARCHS_FILE) 2>/dev/null)))
ARCHS_WERE_GIVEN := $(filter-out undefined,$(origin CUDA_ARCHS))
CUDA_ARCHS ?= $(eval CUDA_ARCHS := $(DEFAULT_ARCHS))$(CUDA_ARCHS)
NVCCFLAGS ?= -O2
CUDA_INCLUDES ?=
CUDA_LIBRARIES ?= -L$(CUDA_LIB) -Xlinker -rpath,$(CUDA_LIB) -lcublasLt
# The path of libnccl.so, if nccl.h is there too. NCCL= leaves it out.
NCCL ?= $(if $(wildcard $(addsuffix /include/nccl.h,$(CUDA_HOME) /usr/local /usr)),$(firstword $(wildcard \
	$(addsuffix /libnccl.so,$(CUDA_LIB) /usr/local/lib /usr/lib64 /usr/lib/*-linux-gnu /usr/lib))))

CUDA_DEFINES = $(if $(NCCL),-DTRAINKIT_NCCL)
NCCL_LIBRARIES = -L$(dir $(NCCL)) -Xlinker -rpath,$(dir $(NCCL)) -lnccl
CUDA_LINK = $(CUDA_LIBRARIES) $(if $(NCCL),$(NCCL_LIBRARIES))

CUDA_CODE = $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	$(foreach arch,$(subst a,,$(lastword $(CUDA_ARCHS))),-gencode arch=compute_$(arch),code=compute_$(arch))
# conda keeps nccl.h under CUDA_HOME, but not among the headers that its nvcc looks through.
CUDA_COMPILE = $(NVCC) -std=c++17 $(NVCCFLAGS) $(CUDA_CODE) --threads 0 $(CUDA_DEFINES) $(CUDA_INCLUDES) $(INCLUDES) \
	$(if $(NCCL),-I$(CUDA_HOME)/include) -Xcompiler -fPIC

# Checks that suit any GPU, and those that ask the emulator what happened.
CUDA_HARNESS := $(patsubst %.c,$(BUILD)/objects/%.o,$(SOURCES) $(wildcard tests/ops/*.c) tests/unit/check.c \
	tests/unit/models.c tests/unit/adapters.c)
CUDA_TESTS := $(CUDA_HARNESS) $(BUILD)/objects/tests/cuda/backend_test.o
EMULATED_TESTS := $(CUDA_TESTS) $(patsubst %,$(BUILD)/objects/tests/cuda/%_test.o,host products)
RANK_TESTS := $(CUDA_HARNESS) $(patsubst %.c,$(BUILD)/objects/%.o,$(wildcard tests/ranks/*.c) tests/cuda/on_gpus.c)
EMULATED_RANK_TESTS := $(RANK_TESTS) $(if $(NCCL),$(BUILD)/objects/tests/cuda/nccl_test.o)

EMULATOR_WITHOUT = $(if $(NCCL),,nccl)
include tests/emulator/emulator.mk tests/emulator/libraries.mk

# The part of `make test` that needs the toolkit.
ifneq ($(NVCC),)
CUDA_SUITE_PROGRAM = $(EMULATOR_BUILD)/cuda_tests $(EMULATOR_BUILD)/rank_tests $(BUILD)/train_emulated
NO_NCCL = echo "skipped NCCL on the emulator: install nccl.h and libnccl"; echo "0 passed, 0 failed, 1 skipped"; \
	[ -z "$$CI" ]
CUDA_SUITE = $(EMULATOR_BUILD)/cuda_tests; echo "suite ended with $$?"; \
	$(if $(NCCL),$(EMULATOR_BUILD)/rank_tests,$(NO_NCCL))
else
CUDA_SUITE = echo "skipped the CUDA backend on the emulator: install CUDA 12 or later and g++; no GPU is needed"; \
	echo "0 passed, 0 failed, 1 skipped"; [ -z "$$CI" ]
endif

.PHONY: cuda emulated test-cuda test-cuda-ranks test-emulated test-emulated-ranks

# The programs load this only when they are to use a GPU: merely linking cuBLASLt costs 150 MB.
cuda: $(BUILD)/libtrainkit_cuda.so

emulated: $(BUILD)/train_emulated

test-cuda: $(BUILD)/cuda_tests
	@$(RUN) $< $(ONLY)

test-cuda-ranks: $(BUILD)/rank_tests
	@$(RUN) $< $(ONLY)

test-emulated: $(EMULATOR_BUILD)/cuda_tests
	@$< $(ONLY)

test-emulated-ranks: $(EMULATOR_BUILD)/rank_tests
	@$< $(ONLY)

# It changes only when the architectures do, and the backend is then compiled again.
$(CUDA_ARCHS_FILE): always
	@test -n "$(NVCC)" || { echo "$(NO_NVCC)" >&2; exit 1; }
	@test -n "$(CUDA_ARCHS)" || { echo "CUDA_ARCHS is empty, or $(NVCC) does not run" >&2; exit 1; }
	@mkdir -p $(@D)
	@echo "$(strip $(CUDA_ARCHS))" | cmp -s - $@ || echo "$(strip $(CUDA_ARCHS))" > $@

$(BUILD)/objects/trainkit_cuda.o: apps/cli/trainkit_cuda.cu $(BOTH_HEADERS) $(CUDA_ARCHS_FILE)
	@mkdir -p $(@D)
	$(CUDA_COMPILE) -c $< -o $@

$(BUILD)/libtrainkit_cuda.so: $(BUILD)/objects/trainkit_cuda.o
	$(NVCC) -shared $^ -o $@ $(CUDA_LINK)

$(BUILD)/cuda_tests: $(CUDA_TESTS) $(BUILD)/objects/trainkit_cuda.o
	$(NVCC) $^ -o $@ $(CUDA_LINK)

$(BUILD)/rank_tests: $(RANK_TESTS) $(BUILD)/objects/trainkit_cuda.o
	$(NVCC) $^ -o $@ $(CUDA_LINK)

$(EMULATOR_BUILD)/trainkit_cuda.o: apps/cli/trainkit_cuda.cu $(BOTH_HEADERS) $(wildcard tests/emulator/*.h)
	@mkdir -p $(@D)
	$(EMULATOR_COMPILE) $(CUDA_DEFINES) $(INCLUDES) -c $< -o $@

EMULATED_BACKEND = $(EMULATOR_BUILD)/trainkit_cuda.o $(EMULATOR_OBJECTS)

$(BUILD)/train_emulated: $(call with_mpi,$(TRAINER)) $(EMULATED_BACKEND)
	$(EMULATOR_CXX) -rdynamic $^ -o $@ $(MPI_LIBRARIES) $(TRAINER_LIBRARIES) $(EMULATOR_LIBRARIES) -ldl

$(EMULATOR_BUILD)/cuda_tests: $(EMULATED_TESTS) $(EMULATED_BACKEND)
	$(EMULATOR_CXX) $^ -o $@ $(EMULATOR_LIBRARIES)

$(EMULATOR_BUILD)/rank_tests: $(EMULATED_RANK_TESTS) $(EMULATED_BACKEND)
	$(EMULATOR_CXX) $^ -o $@ $(EMULATOR_LIBRARIES)

$(BUILD)/objects/tests/cuda/nccl_test.o: COMPILE += -isystem $(CUDA_HOME)/include

-include $(EMULATED_TESTS:.o=.d) $(EMULATED_RANK_TESTS:.o=.d)
