# Sample Prometheus alert rules. Tune the thresholds to your traffic.
groups:
  - name: millpond
    rules:
      - alert: MillpondMessagesParked
        # Every instance reports the same queue, hence max and not sum.
        expr: max by (queue) (millpond_parked_messages) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} messages of {{ $labels.queue }} are parked"
          description: "See why with: millpond dlq summary {{ $labels.queue }}"

      - alert: MillpondParkingFast
        expr: sum by (handler, queue) (increase(millpond_outcomes_total{outcome="parked"}[10m])) > 100
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.handler }} parked over 100 messages in 10 minutes"

      - alert: MillpondOutputsParked
        # increase() cannot see a series that begins above zero, as a forwarder's does.
        expr: |
          sum by (handler, queue) (
            increase(millpond_outcomes_total{outcome="output_parked"}[10m]) > 0
              or (millpond_outcomes_total{outcome="output_parked"} unless millpond_outcomes_total{outcome="output_parked"} offset 10m)
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "Outputs that their destination did not take were parked for {{ $labels.queue }}"
          description: "The log names the topic and the broker's reason. Mend the destination, then replay them."

      - alert: MillpondRetryingOften
        expr: |
          sum by (handler, queue) (rate(millpond_outcomes_total{outcome="retried"}[5m]))
            / sum by (handler, queue) (rate(millpond_outcomes_total{outcome!~"output_parked|blocked|order_lost"}[5m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the deliveries to {{ $labels.handler }} end in a retry"

      - alert: MillpondPuttingOff
        expr: sum by (handler, queue) (rate(millpond_outcomes_total{outcome="put_off"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.handler }} keeps putting messages off"
          description: "Its dead-letter queue may refuse messages, or its brake's probes may keep failing. The log gives the reason."

      - alert: MillpondHandlerPaused
        expr: max by (handler) (millpond_handler_paused) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.handler }} has stopped taking messages"
          description: "Its dedup, order or rate store is down, or its brake is engaged, by failures or by hand. The log says which."

      - alert: MillpondKeyBlocked
        expr: max by (queue) (millpond_oldest_blocked_key_age_seconds) > 1800
        labels: {severity: warning}
        annotations:
          summary: "A key of {{ $labels.queue }} has been blocked for {{ $value | humanizeDuration }}"
          description: "See which, and why, with: millpond order list {{ $labels.queue }}"

      - alert: MillpondOrderLost
        # A record that cannot be read is reported before the handler has a name, so its series begins above zero.
        expr: |
          sum by (queue) (
            increase(millpond_outcomes_total{outcome="order_lost"}[10m]) > 0
              or (millpond_outcomes_total{outcome="order_lost"} unless millpond_outcomes_total{outcome="order_lost"} offset 10m)
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: "A key of {{ $labels.queue }} may have gone on out of order"
          description: "A waiting message has vanished, or the order store has lost a record. The log names the key."

      - alert: MillpondCallHung
        # One instance is enough, so these three keep the instance's labels.
        expr: millpond_hung_subscriptions > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A call of the handler of {{ $labels.queue }} on {{ $labels.instance }} has long outlived its timeout"
          description: "The log names the message. The liveness probe fails too, and a restart frees the slot."

      - alert: MillpondCallOutlivedChannel
        expr: millpond_subscriptions{state="stuck"} > ignoring (state) millpond_hung_subscriptions
        for: 1m
        labels: {severity: info}
        annotations:
          summary: "A call of the handler of {{ $labels.queue }} on {{ $labels.instance }} has long outlived its channel"
          description: "It may be a healthy long job, whose message the broker has delivered again. The log names the message."

      - alert: MillpondReconnecting
        expr: millpond_subscriptions{state="reconnecting"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not been able to read {{ $labels.queue }} for 5 minutes"
          description: "The broker is out of reach, or refuses the subscription. The log gives the reason."

      - alert: MillpondRetriesLate
        expr: histogram_quantile(0.99, sum by (handler, queue, le) (rate(millpond_retry_lateness_seconds_bucket[10m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Retries of {{ $labels.handler }} start over a minute late"
          description: "A retry returns to the back of {{ $labels.queue }}, so look for a backlog there."

      - alert: MillpondDepthUnknown
        expr: max by (queue) (millpond_depth_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No instance can count the messages of {{ $labels.queue }}, so parked ones would go unnoticed"

      - alert: MillpondHarmfulPolicy
        expr: max by (queue) (millpond_harmful_policies) > 0
        labels: {severity: critical}
        annotations:
          summary: "A broker policy can lose the waiting or parked messages of {{ $labels.queue }}"
          description: "See which, and the command that mends it, with: millpond status {{ $labels.queue }}"
