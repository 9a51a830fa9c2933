# Runs CUDA source on the CPU. Needs g++, and the CUDA toolkit's headers and libcublasLt, but no GPU or driver.
#
#     $(EMULATOR_COMPILE) -c kernels.cu -o $(EMULATOR_BUILD)/kernels.o
#     $(EMULATOR_CXX) $(EMULATOR_BUILD)/kernels.o $(EMULATOR_OBJECTS) -o program $(EMULATOR_LIBRARIES)
#
# EMULATOR_MODE is plain, sanitize (ASan and UBSan) or race (the emulator's own race detector).
# process.h lists what the environment sets at run time.
EMULATOR_MODE ?= plain
CUDA_HOME ?= /usr/local/cuda
BUILD ?= build
EMULATOR_CXX ?= g++
# Of CUDA source. Instrumented code takes longer to optimise than to run.
EMULATOR_OPTIMIZE_plain = -O2
EMULATOR_OPTIMIZE_sanitize = -Og
EMULATOR_OPTIMIZE_race = -O1
EMULATOR_OPTIMIZE ?= $(EMULATOR_OPTIMIZE_$(EMULATOR_MODE))
# Stand-ins to leave out, whose headers are not installed: nccl.
EMULATOR_WITHOUT ?=

ifeq ($(filter plain sanitize race,$(EMULATOR_MODE)),)
$(error EMULATOR_MODE is '$(EMULATOR_MODE)', not plain, sanitize or race)
endif

EMULATOR_BUILD = $(BUILD)/emulator-$(EMULATOR_MODE)
# A mode compiles only these parts of the emulator its own way, and shares the rest with the others.
EMULATOR_OWN_sanitize = fiber heap shared
EMULATOR_OWN_race = grid race shared warp
EMULATOR_OWN = $(EMULATOR_OWN_$(EMULATOR_MODE))
EMULATOR_PARTS = $(filter-out $(EMULATOR_WITHOUT),$(basename $(notdir $(wildcard tests/emulator/*.cpp))))
EMULATOR_OWN_OBJECTS = $(EMULATOR_OWN:%=$(EMULATOR_BUILD)/%.o)
EMULATOR_COMMON_OBJECTS = $(patsubst %,$(BUILD)/emulator/%.o,$(filter-out $(EMULATOR_OWN),$(EMULATOR_PARTS)))
EMULATOR_OBJECTS = $(EMULATOR_OWN_OBJECTS) $(EMULATOR_COMMON_OBJECTS)

# EMULATOR_SANITIZE also suits C files that go into the same program. A null or a wrapped pointer faults when it is
# used, with no check of its own.
EMULATOR_SANITIZE_sanitize = -fsanitize=address,undefined -fno-sanitize=null,pointer-overflow -fno-sanitize-recover=all \
	-fno-omit-frame-pointer
EMULATOR_SANITIZE = $(EMULATOR_SANITIZE_$(EMULATOR_MODE))
EMULATOR_DEFINES_race = -DEMULATOR_RACE
EMULATOR_INSTRUMENT_race = -fsanitize=thread --param tsan-instrument-func-entry-exit=0 -Wno-tsan \
	-fno-builtin-memcpy -fno-builtin-memset -U_FORTIFY_SOURCE

# EMULATOR_CXXFLAGS is for host C++, and EMULATOR_CUDA_FLAGS for CUDA source. Neither is for linking.
EMULATOR_COMMON_FLAGS = -std=c++17 -O2 -g1 -Wall -Wextra -pthread -fno-strict-aliasing -ffp-contract=off \
	-Itests/emulator/include -isystem $(CUDA_HOME)/include
EMULATOR_CXXFLAGS = $(EMULATOR_COMMON_FLAGS) $(EMULATOR_SANITIZE) $(EMULATOR_DEFINES_$(EMULATOR_MODE))
EMULATOR_CUDA_FLAGS = $(EMULATOR_CXXFLAGS) $(EMULATOR_OPTIMIZE) $(EMULATOR_INSTRUMENT_$(EMULATOR_MODE)) \
	-Wno-unknown-pragmas -Wno-psabi -include tests/emulator/device.h -x c++
EMULATOR_COMPILE = $(EMULATOR_CXX) $(EMULATOR_CUDA_FLAGS)
EMULATOR_LIBRARIES = $(EMULATOR_SANITIZE) -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(CUDA_HOME)/lib64 -lcublasLt -lm -pthread

# Including this file does not change the default goal.
EMULATOR_EARLIER_GOAL := $(.DEFAULT_GOAL)

$(EMULATOR_COMMON_OBJECTS): $(BUILD)/emulator/%.o: tests/emulator/%.cpp
	@mkdir -p $(@D)
	$(EMULATOR_CXX) $(EMULATOR_COMMON_FLAGS) -MMD -MP -c $< -o $@

$(EMULATOR_OWN_OBJECTS): $(EMULATOR_BUILD)/%.o: tests/emulator/%.cpp
	@mkdir -p $(@D)
	$(EMULATOR_CXX) $(EMULATOR_CXXFLAGS) -MMD -MP -c $< -o $@

$(EMULATOR_BUILD)/selftest/%.o: tests/emulator/selftest/%.cu
	@mkdir -p $(@D)
	$(EMULATOR_COMPILE) -MMD -MP -c $< -o $@

EMULATOR_SELFTEST = $(patsubst %,$(EMULATOR_BUILD)/selftest/%.o,main kernels hopper runtime)

# It starts hundreds of times, and loading cuBLASLt would take most of that time.
$(EMULATOR_BUILD)/selftest/core: $(EMULATOR_SELFTEST) $(filter-out %/cublaslt.o %/product.o %/nccl.o,$(EMULATOR_OBJECTS))
	$(EMULATOR_CXX) $^ -o $@ $(filter-out -lcublasLt,$(EMULATOR_LIBRARIES))

.PHONY: test-emulator
test-emulator: $(EMULATOR_COMMON_OBJECTS)
	for mode in plain sanitize race; do \
		$(MAKE) -f tests/emulator/emulator.mk BUILD="$(BUILD)" EMULATOR_MODE=$$mode \
			"$(BUILD)/emulator-$$mode/selftest/core" || exit 1; \
	done
	BUILD="$(BUILD)" sh tests/emulator/selftest/run.sh

-include $(EMULATOR_OBJECTS:.o=.d) $(EMULATOR_SELFTEST:.o=.d)
.DEFAULT_GOAL := $(EMULATOR_EARLIER_GOAL)
