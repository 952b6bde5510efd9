# `make help` lists the targets.

BUILD ?= build
PYTHON ?= python3
CFLAGS ?= -O2 -g

# Variables that run pkg-config use `=`, so that `make deps all` asks only after deps has run.
DAEMON_PACKAGES := libuv yaml-0.1 rdkafka json-c libxxhash libmicrohttpd libsystemd
CLI_PACKAGES := json-c libxxhash
WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Wformat=2 -Wstrict-prototypes \
	-Wmissing-prototypes -Wvla $(if $(WERROR),-Werror)
SANITIZER := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
LANGUAGE := -std=c11 -D_GNU_SOURCE -Isrc -Iinclude
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) $(SANITIZER) -pthread -fPIC -fvisibility=hidden \
	$(CPPFLAGS) $(CFLAGS)
LINK = $(CC) $(SANITIZER) -pthread $(CFLAGS) $(LDFLAGS)

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard $(1)))

# The client library needs libc alone.
CLIENT_OBJECTS := $(call objects,src/client/*.c src/protocol/*.c \
	$(addprefix src/base/,bytes.c clock.c error.c text.c) \
	$(addprefix src/update/,descriptor.c rules.c update.c) \
	$(addprefix src/format/,easyrec.c format.c))
CORE_OBJECTS := $(call objects,$(patsubst %,src/%/*.c,base update format protocol client journal \
	sink config))

.PHONY: all clean
all: $(BUILD)/steprelayd $(BUILD)/steprelay $(BUILD)/libsteprelay.so $(BUILD)/libsteprelay.a

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) -MMD -MP -c $< -o $@

# An archive, so that each program takes only what it calls.
$(BUILD)/core.a: $(CORE_OBJECTS)
	rm -f $@
	$(AR) rcs $@ $^

$(BUILD)/steprelayd: $(call objects,src/daemon/*.c) $(BUILD)/core.a
	$(LINK) $^ $$(pkg-config --libs $(DAEMON_PACKAGES)) -o $@

$(BUILD)/steprelay: $(call objects,src/cli/*.c) $(BUILD)/core.a
	$(LINK) $^ $$(pkg-config --libs $(CLI_PACKAGES)) -o $@

$(BUILD)/libsteprelay.so: $(CLIENT_OBJECTS)
	$(LINK) -shared -Wl,-soname,libsteprelay.so.0 $^ -o $@
	ln -sf libsteprelay.so $@.0

# One object with the internal names made local, so that they cannot clash with a program's.
$(BUILD)/libsteprelay.a: $(CLIENT_OBJECTS)
	$(LD) -r $^ -o $(BUILD)/obj/steprelay.o
	objcopy --localize-hidden $(BUILD)/obj/steprelay.o
	rm -f $@
	$(AR) rcs $@ $(BUILD)/obj/steprelay.o

clean:
	rm -rf $(BUILD)

-include $(wildcard $(BUILD)/obj/*/*/*.d)
