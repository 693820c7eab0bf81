.DEFAULT_GOAL := help
.PHONY: help demo check test lint bench chaos fuzz

FUZZTIME ?= 10s
WITH_SERVERS := MILLPOND_REQUIRE_SERVERS=1 scripts/servers run --

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  make %-6s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo 'Servers are started on loopback and thrown away, unless AMQP_URL, REDIS_URL or POSTGRES_URL names one.'
	@echo 'RABBITMQ_VERSION is 4.2.5 (default), 3.13.7 or 3.10.8.'

demo: ## Watch a retry, a duplicate and a parked message
	@scripts/demo

check: ## Vet, and run the tests that need no server, in under a minute
	@go vet ./...
	@env -u AMQP_URL -u REDIS_URL -u POSTGRES_URL -u MILLPOND_REQUIRE_SERVERS go test -short ./...

test: ## Run every test on real servers; a skip fails (PKG=./topology RUN=TestName)
	@$(WITH_SERVERS) scripts/test $(PKG)

lint: ## Build, vet and lint every module
	@scripts/lint

bench: ## Measure throughput and latency (ARGS=-help)
	@$(WITH_SERVERS) go run -C bench . $(ARGS)

chaos: ## Kill workers and servers under load, and check that nothing is lost
	@MILLPOND_CHAOS=full $(WITH_SERVERS) go test ./internal/test/chaos -run 'TestChaos|TestCluster' -v -timeout 30m -count=1

fuzz: ## Run each fuzz target (FUZZTIME=10s)
	@scripts/fuzz $(FUZZTIME)

# Through the environment and unexpanded, so that a pattern's | and $ arrive whole.
override RUN := $(value RUN)
export RUN
