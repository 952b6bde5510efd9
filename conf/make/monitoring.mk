# The alert rules and the dashboard, tested with a real Prometheus.

DEBIAN_test-monitoring += $(DEBIAN_python)

PROMETHEUS := $(BUILD)/prometheus

.PHONY: test-monitoring

test-monitoring: $(RUN_PYTHON_NEEDS) $(VENV)/test.ok $(PROMETHEUS)/ok ## Test the metrics, alerts and dashboard with Prometheus
	@$(PYTEST) $(or $(TESTS),tests/monitoring)

# Debian's package is only unpacked: installed, it would start a server on every address.
$(PROMETHEUS)/ok: | $(AFTER_DEPS)
	$(call step,APT) cd $(@D) && rm -f ./*.deb && \
		{ apt-get -qq -o APT::Sandbox::User="$$(id -un)" download prometheus || \
		{ echo 'Prometheus could not be fetched. Run `apt-get update` first.' >&2; exit 1; }; } && \
		dpkg-deb --extract prometheus_*.deb . && rm ./*.deb && touch $(@F)
