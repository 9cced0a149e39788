# A server with Prometheus and Grafana, for one machine. See docs/deployment.md.
name: truedraft

services:
  truedraft:
    build:
      context: ..
      dockerfile: deploy/Dockerfile.cpu
    image: truedraft:cpu
    # Without TRUEDRAFT_API_KEY, the first start makes a key, and the volume keeps it.
    entrypoint:
      - sh
      - -ec
      - |
        if [ -z "$$TRUEDRAFT_API_KEY" ]; then
          file="$$HF_HOME/api-key"
          [ -s "$$file" ] || (umask 077; python -c 'import secrets; print(secrets.token_hex())' > "$$file")
          export TRUEDRAFT_API_KEY="$$(cat "$$file")"
        fi
        exec truedraft "$$@"
      - sh
    command:
      - serve
      - --model=${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      - --draft=${DRAFT:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
    # Passed on only if they are set.
    environment:
      HF_TOKEN:
      TRUEDRAFT_API_KEY:
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051
    volumes:
      - models:/cache
    read_only: true
    tmpfs:
      - /tmp:mode=1777
    shm_size: 1gb
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Reaps Ray's processes when their parents die.
    init: true
    # Longer than --drain-timeout.
    stop_grace_period: 45s
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client, sys;
          server = http.client.HTTPConnection("127.0.0.1:8000");
          server.request("GET", "/health");
          sys.exit(server.getresponse().status != 200)
      interval: 15s
      timeout: 10s
      start_period: 30m

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      # By default it lets every web page read its answers.
      - --web.cors.origin=none
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the admin of Grafana}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/truedraft.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/truedraft.json:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  models:
  prometheus:
  grafana:
