# The column join, as a library that tests/bench/sharded.py times.

bench: $(BUILD)/bench/bare_join.so

$(BUILD)/bench/bare_join.so: $(BUILD)/obj/tests/bench/bare_join.o $(BUILD)/core.a
	$(call step,LINK) $(LINK) -shared $^ $(LIBS) -o $@
