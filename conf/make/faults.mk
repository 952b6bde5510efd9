# The daemon that the fault tests run: the same sources, with crash points and with its file calls
# sent through tests/faults/inject.c. None of that is in the daemon that ships.

FAULT_DAEMON := $(BUILD)/faults/steprelayd
WRAPPED_CALLS := openat pread pwrite ftruncate fdatasync fsync close fstat stat lstat unlink rename \
	mkdir opendir
# These come before core.a, so the linker never takes its copies of them.
CRASH_POINT_OBJECTS := $(patsubst %.c,$(BUILD)/obj/faults/%.o, \
	$(shell grep -lw crash_point src/*/*.c))

# LONG=1 gives the counts in docs/reliability.md. SEED picks other loads and moments.
test-faults: export STEPRELAY_FAULTS_LONG = $(LONG)
test-faults: export STEPRELAY_FAULTS_SEED = $(SEED)
test-faults: $(FAULT_DAEMON)

$(BUILD)/obj/faults/%.o: %.c | $(BUILD)/packages.ok
	$(call step,CC) $(COMPILE) -DSTEPRELAY_CRASH_POINTS -MMD -MP -c $< -o $@

$(FAULT_DAEMON): $(CRASH_POINT_OBJECTS) $(call objects,tests/faults/inject.c) \
		$(filter-out $(subst /obj/faults/,/obj/,$(CRASH_POINT_OBJECTS)),$(DAEMON_OBJECTS)) \
		$(BUILD)/core.a
	$(call step,LINK) $(LINK) $(WRAPPED_CALLS:%=-Wl,--wrap=%) $^ $(LIBS) -o $@
