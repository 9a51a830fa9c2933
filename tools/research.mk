# The examples of examples/research, as one program. The Makefile includes this after bench.mk.
RESEARCH := $(patsubst %.c,$(BUILD)/objects/%.o,apps/research.c $(wildcard examples/research/*.c))
RESEARCH_BASE := $(filter-out %/custom_op.o,$(RESEARCH)) $(patsubst %,$(BUILD)/objects/apps/cli/%.o,flags gpu help text)

all test test-programs test-reference: $(BUILD)/research
cuda-examples: $(BUILD)/research_cuda
emulated: $(BUILD)/research_emulated $(BUILD)/research_emulated_c
test: $(if $(NVCC),$(BUILD)/research_emulated $(BUILD)/research_emulated_c)

$(RESEARCH): $(C_HEADER)

$(BUILD)/research: $(RESEARCH_BASE) $(filter %/custom_op.o,$(RESEARCH)) $(call with_mpi,$(LIBRARY_OBJECT))
	$(COMPILE) $^ -o $@ $(MPI_LIBRARIES) $(LIBRARIES)

# These two have the custom op's CUDA kernels as well.
$(BUILD)/research_cuda: examples/research/custom_op.c $(RESEARCH_BASE) $(LIBRARY_OBJECT) $(BUILD)/objects/trainkit_cuda.o
	$(CUDA_COMPILE) -x cu -c $< -o $@.o
	$(NVCC) -Xlinker --export-dynamic $@.o $(filter %.o,$^) -o $@ $(CUDA_LINK)

$(BUILD)/research_emulated: examples/research/custom_op.c $(RESEARCH_BASE) $(LIBRARY_OBJECT) $(EMULATED_BACKEND)
	$(EMULATOR_COMPILE) $(INCLUDES) -c $< -o $@.o
	$(EMULATOR_CXX) -rdynamic $@.o $(filter %.o,$^) -o $@ $(EMULATOR_LIBRARIES) -ldl

# This one lacks them, as build/research does on a real GPU.
$(BUILD)/research_emulated_c: $(RESEARCH_BASE) $(filter %/custom_op.o,$(RESEARCH)) $(LIBRARY_OBJECT) $(EMULATED_BACKEND)
	$(EMULATOR_CXX) -rdynamic $^ -o $@ $(EMULATOR_LIBRARIES) -ldl

-include $(RESEARCH:.o=.d)
