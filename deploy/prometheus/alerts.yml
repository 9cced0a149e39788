# docs/metrics.md explains each alert. A ratio's denominator has a floor, which keeps a rule
# quiet on an idle server, and on one with too little traffic to judge.
groups:
  - name: truedraft
    rules:
      - alert: TruedraftUnreachable
        expr: up == 0 and on (job, instance) max_over_time(truedraft_replica_up[1d])
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} no longer answers scrapes"
          description: >-
            The front door has ended, or cannot be reached. Read the last lines of its log, and
            check the network and the TLS settings of the scrape.

      - alert: TruedraftNoServer
        expr: absent(truedraft_replica_up)
        for: 30m
        labels:
          severity: critical
        annotations:
          summary: No server has loaded its model
          description: >-
            A new server may be failing to start, downloading, or waiting for hosts. Read its log.

      - alert: TruedraftNoReplicaUp
        expr: max without (replica) (truedraft_replica_up) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has no replica up"
          description: >-
            Requests wait, and fail after --recovery-timeout. The log says why the replica was lost
            and what its rebuild is waiting for. Check that every host has joined.

      - alert: TruedraftReplicaDown
        expr: >-
          truedraft_replica_up == 0
          and ignoring (replica) max without (replica) (truedraft_replica_up) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.instance }} has not come back"
          description: >-
            The other replicas carry its load. The log says what its rebuild is waiting for. Check
            that every host has joined.

      - alert: TruedraftReplicaRestarts
        expr: increase(truedraft_replica_restarts_total[30m]) > 2.5
        labels:
          severity: warning
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.instance }} keeps being lost"
          description: >-
            It was lost three times or more in 30 minutes, and its streams paused each time. The log
            gives each cause. Look for out-of-memory kills, a bad link between hosts, a short
            --step-timeout, or a rise in truedraft_crashing_requests_total.

      - alert: TruedraftInexact
        expr: truedraft_inexact == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} may give different answers to the same request"
          description: >-
            --allow-inexact kept kernels that failed the start-up check. Restart without that flag.

      # Unlike the share of drafts accepted, this does not depend on the width or on lookup.
      - alert: TruedraftAcceptanceCollapsed
        expr: >-
          increase(truedraft_spec_right_first_choices_total[30m])
          / (increase(truedraft_spec_first_choices_total[30m]) > 100) < 0.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The drafter of {{ $labels.instance }} is rarely right"
          description: >-
            It guesses {{ $value | humanizePercentage }} of tokens. Answers are unchanged, but
            slower than they could be. Check that --draft was made for this model, and whether the
            language or the temperature of requests has changed.

      - alert: TruedraftSpeculationLoses
        expr: >-
          sum without (work) (increase(truedraft_spec_plain_seconds_total[15m]))
          / (sum without (work) (increase(truedraft_spec_spent_seconds_total[15m])) > 90) < 0.85
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} would be faster without speculation"
          description: >-
            It runs at an estimated {{ $value | humanizePercentage }} of plain decoding's speed.
            Use --width auto, which narrows under load, or else a cheaper drafter.

      - alert: TruedraftQueueing
        expr: avg_over_time(truedraft_queued_requests[5m]) >= 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Requests keep waiting to start on {{ $labels.instance }}"
          description: >-
            If the KV cache is full, give it more memory. If --max-running-requests are running and
            tokens still come fast enough, raise that. Otherwise add replicas.

      # Pages that only the prefix cache holds are not counted as used.
      - alert: TruedraftKvPressure
        expr: >-
          max without (pool) (
            avg_over_time(truedraft_kv_cache_used_tokens[5m]) / truedraft_kv_cache_capacity_tokens
          ) > 0.9
          or increase(truedraft_preemptions_total[5m]) > 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The KV cache of {{ $labels.instance }} is too small for its load"
          description: >-
            It is over 90% full, or requests keep losing their pages and are computed again. Raise
            --kv-cache-tokens, lower --max-running-requests, or add replicas.
