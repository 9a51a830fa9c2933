# The driver through which the tests render chat templates. It needs only the header's declarations.
CHAT_TEMPLATE_SOURCES := $(wildcard apps/chat/jinja*.c apps/chat/template*.c)
RENDER_CHAT := $(patsubst %.c,$(BUILD)/objects/%.o,tests/reference/render_chat.c $(CHAT_TEMPLATE_SOURCES) \
	$(addprefix apps/cli/,arena.c flags.c help.c json.c))

test test-programs test-reference: $(BUILD)/render_chat

$(RENDER_CHAT): $(C_HEADER)

$(BUILD)/render_chat: $(RENDER_CHAT)
	$(COMPILE) $^ -o $@ $(LIBRARIES)

-include $(BUILD)/objects/tests/reference/render_chat.d
