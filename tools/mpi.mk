# All that needs MPI. The Makefile includes this. `MPICC=` leaves MPI out.
MPICC ?= $(shell command -v mpicc)

# What to compile and to link with, from the command that an `mpicc -show` prints.
mpi_flags = -DTRAINKIT_MPI $(patsubst -I%,-isystem %,$(filter -I%,$(1)))
mpi_libraries = $(filter -L% -l% -Wl%,$(1))

ifneq ($(MPICC),)
MPI_COMMAND := $(shell $(MPICC) -show)
MPI_FLAGS := $(call mpi_flags,$(MPI_COMMAND))
MPI_LIBRARIES := $(call mpi_libraries,$(MPI_COMMAND))

# with_mpi,OBJECTS: those that MPI changes are built apart, so that other programs need not link it.
with_mpi = $(foreach o,$(1),$(if $(filter %/trainkit.o %/comm/mpi.o %/comm/connect.o,$(o)),$(o:.o=.mpi.o),$(o)))
MPI_TESTS := $(call with_mpi,$(patsubst %.c,$(BUILD)/objects/%.o,$(SOURCES) $(wildcard tests/ranks/*.c) \
	tests/unit/check.c tests/unit/models.c tests/unit/adapters.c)) $(BUILD)/objects/tests/mpi/on_processes.mpi.o

test test-programs: $(BUILD)/mpi_tests

$(BUILD)/objects/%.mpi.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) $(MPI_FLAGS) $(INCLUDES) -Isrc -Itests -MMD -MP -c $< -o $@

$(BUILD)/mpi_tests: $(MPI_TESTS)
	$(COMPILE) $^ -o $@ $(MPI_LIBRARIES) $(LIBRARIES)

-include $(MPI_TESTS:.o=.d)
else
with_mpi = $(1)
endif

# `make test-launchers` runs the trainer under real launchers. It needs a trainer for each MPI that is installed, and one
# with none. They are linked from the modules, so that only two files are compiled again for each MPI.
OPENMPI_CC ?= $(shell command -v mpicc.openmpi)
MPICH_CC ?= $(shell command -v mpicc.mpich)
LAUNCHED := $(BUILD)/launchers
LAUNCHED_OBJECTS := $(filter-out %/trainkit.o,$(TRAINER)) $(patsubst %.c,$(BUILD)/objects/%.o, \
	$(filter-out src/comm/mpi.c src/comm/connect.c,$(SOURCES)) tests/launchers/gpus.c tests/launchers/hold.c)

.PHONY: test-launchers
test-launchers: $(LAUNCHED)/train-none $(if $(OPENMPI_CC),$(LAUNCHED)/train-openmpi) $(if $(MPICH_CC),$(LAUNCHED)/train-mpich)
	@BUILD="$(BUILD)" CC="$(CC)" PYTHON="$(PYTHON)" sh tests/launchers/run.sh $(ONLY)

$(LAUNCHED)/train-none: LAUNCHED_MPI =
$(LAUNCHED)/train-openmpi: LAUNCHED_MPI = $(shell $(OPENMPI_CC) -show)
$(LAUNCHED)/train-mpich: LAUNCHED_MPI = $(shell $(MPICH_CC) -show)

# The two objects are there only because they depend on the headers that the two sources include.
$(addprefix $(LAUNCHED)/train-,none openmpi mpich): $(LAUNCHED_OBJECTS) $(BUILD)/objects/src/comm/mpi.o $(BUILD)/objects/src/comm/connect.o
	@mkdir -p $(@D)
	$(COMPILE) $(if $(LAUNCHED_MPI),$(call mpi_flags,$(LAUNCHED_MPI))) -Isrc src/comm/mpi.c src/comm/connect.c $(LAUNCHED_OBJECTS) \
		-o $@ -rdynamic -Wl,--wrap=caught_signal $(call mpi_libraries,$(LAUNCHED_MPI)) $(TRAINER_LIBRARIES) $(LIBRARIES)

-include $(patsubst %.c,$(BUILD)/objects/%.d,$(wildcard tests/launchers/*.c))
