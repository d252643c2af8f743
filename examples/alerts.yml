# Rules for Prometheus, for daemons that are scraped under the job `stower`. See docs/watching.md.
groups:
  - name: stower
    rules:
      - alert: StowerDaemonIsDown
        expr: up{job="stower"} == 0
        for: 2m
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: StowerHasNoReadyFramework
        # Only a framework that leads has stower_nodes, so a standby raises no alarm.
        expr: absent(stower_ready == 1 and on (instance) stower_nodes)
        for: 1m
        annotations:
          summary: "Nothing can be started: GET /readyz says why"
      - alert: StowerNodesAreInTrouble
        expr: stower_nodes{state=~"unreachable|degraded|overcommitted|disk-pressure"} > 0
        for: 10m
        annotations:
          summary: "{{ $value }} nodes are {{ $labels.state }}: see `stower nodes`"
      - alert: StowerQueueIsStuck
        expr: >-
          stower_queue_oldest_seconds > 3600
          and on (instance) increase(stower_container_events_total{event="start"}[30m]) == 0
        annotations:
          summary: "Containers wait, and none has started for half an hour: see `stower queue`"
      - alert: StowerLaunchesAreDropped
        expr: rate(stower_container_events_total{event="dropped"}[10m]) > 0.5
        for: 10m
        annotations:
          summary: "Launches keep being tried again: see `stower nodes`"
      - alert: StowerAnswersWithErrors
        expr: >-
          rate(stower_requests_total{status="5xx"}[10m])
          > on (instance) 0.1 * sum by (instance) (rate(stower_requests_total[10m]))
        for: 10m
        annotations:
          summary: "Over a tenth of requests fail"
      - alert: StowerPoolCannotBuy
        expr: stower_pool_troubles > 0
        for: 15m
        annotations:
          summary: "The provider refuses: see `stower pool`"
