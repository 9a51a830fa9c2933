# libcurl and OpenSSL's libcrypto, which download and verify models from the Hub, if a program can be linked with both.
# `CURL=` leaves them out.
ifeq ($(origin CURL),undefined)
CURL := $(shell echo 'int main(void) { return !curl_url() || !EVP_MD_CTX_new(); }' | \
	$(CC) $(CPPFLAGS) -include curl/curl.h -include openssl/evp.h -x c - -o /dev/null $(LDFLAGS) -lcurl -lcrypto \
	2>/dev/null && echo -lcurl -lcrypto)
endif

# A program that calls model_folder links these, the objects of arena, flags and json, and $(CURL).
HUB_OBJECTS := $(patsubst %.c,$(BUILD)/objects/%.o,$(wildcard apps/cli/hub*.c))
$(HUB_OBJECTS): COMPILE += $(if $(CURL),-DTRAINKIT_CURL)
