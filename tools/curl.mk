# libcurl and OpenSSL's libcrypto, which download and verify models from the Hub, if a program can be linked with both.
# `CURL=` leaves them out.
ifeq ($(origin CURL),undefined)
CURL := $(shell echo 'int main(void) { return !curl_url() || !EVP_MD_CTX_new(); }' | \
	$(CC) $(CPPFLAGS) -include curl/curl.h -include openssl/evp.h -x c - -o /dev/null $(LDFLAGS) -lcurl -lcrypto \
	2>/dev/null && echo -lcurl -lcrypto)
endif

# A program that calls model_folder links these, the objects of arena, flags, help and json, and $(CURL).
HUB_OBJECTS := $(patsubst %.c,$(BUILD)/objects/%.o,$(wildcard apps/cli/hub*.c))
$(HUB_OBJECTS): COMPILE += $(if $(CURL),-DTRAINKIT_CURL)

# The programs of tests/programs/hub_test.sh and tests/reference/check_hub.py.
test test-programs test-reference: $(BUILD)/hub_driver $(BUILD)/hub_server

HUB_DRIVER := $(patsubst %,$(BUILD)/objects/tests/programs/%.o,hub_driver hub_faults)
HUB_WRAPPED := clock_gettime flock fsync nanosleep symlink write

$(BUILD)/hub_driver: $(HUB_DRIVER) $(HUB_OBJECTS) $(patsubst %,$(BUILD)/objects/apps/cli/%.o,arena flags help json) \
		$(call with_mpi,$(BUILD)/objects/apps/cli/trainkit.o)
	$(COMPILE) $^ -o $@ $(HUB_WRAPPED:%=-Wl,--wrap=%) $(MPI_LIBRARIES) $(CURL) $(LIBRARIES)

$(BUILD)/hub_server: $(BUILD)/objects/tests/programs/hub_server.o
	$(COMPILE) $^ -o $@ $(LDFLAGS)

-include $(HUB_DRIVER:.o=.d)
