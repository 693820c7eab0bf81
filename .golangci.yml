version: "2"

run:
  allow-parallel-runners: true

formatters:
  enable: [gofmt, goimports]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

linters:
  default: standard
  enable: [depguard, errorlint, misspell, revive, unconvert]

  exclusions:
    # Unchecked Close, Flush and Print.
    presets: [std-error-handling]

  settings:
    revive:
      rules:
        - name: exported
        - name: package-comments

    # Imports point one way: cmd → pond → rabbitmq → topology, and everything → middleware.
    # A package name is a prefix unless it ends in $.
    depguard:
      rules:
        middleware:
          files: ["${config-path}/middleware/**", "!$test"]
          deny:
            - { pkg: github.com/rabbitmq/amqp091-go, desc: middleware knows no AMQP }
            - { pkg: github.com/ThreeDotsLabs/watermill-amqp, desc: middleware knows no AMQP }
            - { pkg: github.com/millpond-go/millpond/rabbitmq, desc: middleware knows no AMQP }
            - { pkg: github.com/millpond-go/millpond/topology, desc: middleware knows no AMQP }
            - { pkg: github.com/millpond-go/millpond$, desc: the pond imports middleware }
        topology:
          files: ["${config-path}/topology/**", "!$test"]
          deny:
            - { pkg: github.com/ThreeDotsLabs/, desc: topology knows no Watermill }
            - { pkg: github.com/millpond-go/millpond/rabbitmq, desc: rabbitmq imports topology }
            - { pkg: github.com/millpond-go/millpond$, desc: the pond imports topology }
        rabbitmq:
          files: ["${config-path}/rabbitmq/**", "!$test"]
          deny:
            - { pkg: github.com/millpond-go/millpond$, desc: the pond imports rabbitmq }
            - { pkg: github.com/millpond-go/millpond/deadletter, desc: deadletter builds on rabbitmq }
        core:
          files:
            - "${config-path}/*.go"
            - "${config-path}/{middleware,rabbitmq,topology}/**"
            - "${config-path}/internal/{policies,scheduler,layout}/**"
            - "!${config-path}/middleware/*/{redis,pg}*/**"
            - "!$test"
          deny:
            - { pkg: github.com/redis/, desc: &light users of the core must not have to compile this }
            - { pkg: github.com/jackc/, desc: *light }
            - { pkg: github.com/prometheus/, desc: *light }
            - { pkg: go.opentelemetry.io/, desc: *light }
            - { pkg: github.com/spf13/, desc: *light }
            - { pkg: github.com/schollz/progressbar, desc: *light }
            - { pkg: golang.org/x/term, desc: *light }
            - { pkg: github.com/millpond-go/millpond/middleware/dedup/redisstore, desc: *light }
            - { pkg: github.com/millpond-go/millpond/middleware/dedup/pgstore, desc: *light }
            - { pkg: github.com/millpond-go/millpond/middleware/order/redisorder, desc: *light }
            - { pkg: github.com/millpond-go/millpond/middleware/order/pgorder, desc: *light }
            - { pkg: github.com/millpond-go/millpond/middleware/limit/redislimit, desc: *light }
        cmd:
          files: ["$all", "!${config-path}/cmd/**", "!$test"]
          deny:
            - { pkg: github.com/millpond-go/millpond/cmd, desc: nothing imports the CLI }
