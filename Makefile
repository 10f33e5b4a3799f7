# Each target installs what it lacks first. docs/testing.md has the details.

# Where scripts/install-tools puts toolchains.
PILOTLIGHT_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pilotlight
export PILOTLIGHT_CACHE
export PATH := $(PILOTLIGHT_CACHE)/bin:$(HOME)/.cargo/bin:$(PATH):/usr/local/go/bin:/usr/sbin:/sbin

.PHONY: help run demo test test-extended test-package lint bench sweep fuzz soak package build-tools test-tools

help: ## this list
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' Makefile | expand -t 20

run: build-tools ## build and start the exporter; ARGS='--config FILE' passes flags
	@scripts/run $(ARGS)

demo: test-tools ## cause packet drops, and follow them to their cause
	@scripts/demo $(ARGS)

test: test-tools ## unit tests, this kernel and one guest; ONLY=SUITE TEST=NAME KERNEL=6.1 choose others
	@tests/run $(if $(KERNEL),--kernel $(KERNEL)) '$(ONLY)' $(TEST)

test-extended: test-tools ## the other suites: the other guests, pods, real clients and packages
	@PROFILE=$(or $(PROFILE),dev) tests/run --extended $(if $(KERNEL),--kernel $(KERNEL)) '$(ONLY)' $(TEST)

test-package: test-tools ## the tests of what `make package` builds
	@tests/run package_ $(TEST)

lint: test-tools ## every linter
	@scripts/lint

bench: test-tools ## measure the overhead
	@tests/bench/run $(ARGS)

sweep: test-tools ## probe hundreds of kernel functions in both guests
	@tests/sweep/run $(ARGS)

fuzz: test-tools ## fuzz the parsers
	@tests/fuzz/run $(ARGS)

soak: test-tools ## a long run under churn
	@tests/soak/run $(ARGS)

package: build-tools ## a static binary in a tarball, and a .deb, in dist/
	@scripts/package

build-tools:
	@scripts/install-tools build

test-tools:
	@scripts/install-tools test
