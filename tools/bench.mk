# The kernel benchmark, the CUDA examples and the checks of whole CUDA programs. The Makefile includes this after cuda.mk.
BENCH := $(patsubst %,$(BUILD)/objects/%.o,bench/main bench/device apps/cli/flags apps/cli/gpu apps/cli/help)
CPU_BENCH := $(patsubst bench/cpu/%.c,$(BUILD)/bench_%,$(wildcard bench/cpu/*.c))
CUDA_EXAMPLES := $(patsubst examples/%.cu,$(BUILD)/%,$(wildcard examples/cuda/*.cu))
LIBRARY_OBJECT := $(BUILD)/objects/apps/cli/trainkit.o
EMULATED_EXAMPLES := $(CUDA_EXAMPLES:=_emulated)
TOOLKIT = BUILD="$(BUILD)" NVCC="$(NVCC)" CUDA_HOME="$(CUDA_HOME)"
# For `make gpu-check`: the parts to run, and the path of the Tiny Shakespeare text. docs/benchmarks.md has the rest.
PARTS ?=
SHAKESPEARE ?=
GPU_CHECK = $(TOOLKIT) PYTHON="$(PYTHON)" PARTS="$(PARTS)" SHAKESPEARE="$(SHAKESPEARE)" bash tools/gpu-check.sh

.PHONY: benchmarks cpu-benchmarks cuda-examples emulated-examples test-cuda-programs check-sass gpu-check gpu-rehearsal

all test test-programs: $(BUILD)/bench
benchmarks: $(BUILD)/bench cpu-benchmarks
cpu-benchmarks: $(CPU_BENCH)
emulated: $(BUILD)/bench_emulated

cuda-examples: $(CUDA_EXAMPLES)
emulated-examples: $(EMULATED_EXAMPLES)

test-cuda-programs: $(BUILD)/train $(BUILD)/bench cuda cuda-examples emulated emulated-examples
	@$(TOOLKIT) NCCL="$(NCCL)" CC="$(CC)" sh tests/cuda/programs.sh

ifneq ($(ARCHS_WERE_GIVEN),)
check-sass: $(BUILD)/objects/trainkit_cuda.o
	@sh tools/check-sass.sh $< $(CUDA_ARCHS)
else
# Every architecture that we look after, whatever GPUs are here, in a folder of its own.
check-sass:
	@test -n "$(NVCC)" || { echo "$(NO_NVCC)" >&2; exit 1; }
	@$(MAKE) --no-print-directory $@ BUILD="$(BUILD)/sass" CUDA_ARCHS="$$(sh tools/cuda-archs.sh "$(NVCC)" checked)"
endif

gpu-check:
	@$(GPU_CHECK)

gpu-rehearsal:
	@$(GPU_CHECK) --rehearse

# The benchmarks call the header's private functions, which are static. So each is one translation unit that starts
# with the implementation, and src/ is not on its include path. TRAINKIT_STATIC lets the compiler skip what is unused.
AFTER_THE_HEADER = $(COMPILE) $(INCLUDES) -Itests -D_POSIX_C_SOURCE=200809L -DTRAINKIT_IMPLEMENTATION -DTRAINKIT_STATIC \
	-DTRAINKIT_NO_IO -include $(HEADERS)/trainkit.h -MMD -MP

$(BUILD)/objects/bench/main.o: bench/main.c $(C_HEADER)
	@mkdir -p $(@D)
	$(AFTER_THE_HEADER) $(addprefix -include ,tests/ops/table.c bench/options.c bench/measure.c) -c $< -o $@

$(BUILD)/objects/bench/cpu/%.o: bench/cpu/%.c $(C_HEADER)
	@mkdir -p $(@D)
	$(AFTER_THE_HEADER) $(OP_TABLE) -c $< -o $@

$(BUILD)/objects/bench/cpu/products.o: OP_TABLE = -include tests/ops/table.c
$(BUILD)/objects/bench/device.o: $(C_HEADER)

$(BUILD)/bench: $(BENCH)
	$(COMPILE) $^ -o $@ $(LIBRARIES)

$(CPU_BENCH): $(BUILD)/bench_%: $(BUILD)/objects/bench/cpu/%.o
	$(COMPILE) $^ -o $@ $(LIBRARIES)

$(BUILD)/bench_emulated: $(BENCH) $(EMULATED_BACKEND)
	$(EMULATOR_CXX) -rdynamic $^ -o $@ $(EMULATOR_LIBRARIES) -ldl

# The link is a step of its own, since with --threads the device links of several architectures race for one file.
$(CUDA_EXAMPLES): $(BUILD)/%: examples/%.cu $(LIBRARY_OBJECT) $(BUILD)/objects/trainkit_cuda.o
	@mkdir -p $(@D)
	$(CUDA_COMPILE) -c $< -o $@.o
	$(NVCC) $@.o $(filter %.o,$^) -o $@ $(CUDA_LINK)

$(EMULATED_EXAMPLES): $(BUILD)/%_emulated: examples/%.cu $(LIBRARY_OBJECT) $(EMULATED_BACKEND)
	@mkdir -p $(@D)
	$(EMULATOR_COMPILE) $(INCLUDES) -c $< -o $@.o
	$(EMULATOR_CXX) $@.o $(LIBRARY_OBJECT) $(EMULATED_BACKEND) -o $@ $(EMULATOR_LIBRARIES)

-include $(BENCH:.o=.d) $(wildcard $(BUILD)/objects/bench/cpu/*.d)
