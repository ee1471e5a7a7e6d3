# The app and its ingress are on a network with no way out but the egress. See docs/deploy.md.
x-guard: &guard
  build: {context: .., dockerfile: deploy/Dockerfile}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  stop_grace_period: 30s
  environment:
    OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318

services:
  app:
    image: ${APP_IMAGE:?name your app's image}
    network_mode: service:ingress
    depends_on: {ingress: {condition: service_healthy}}
    environment:
      http_proxy: &proxy http://127.0.0.1:8080
      https_proxy: *proxy
      HTTP_PROXY: *proxy
      HTTPS_PROXY: *proxy
      SSL_CERT_FILE: /etc/guard-ca.pem
    volumes:   # the certificate alone, not its key
      - {type: volume, source: ingress-state, target: /etc/guard-ca.pem, read_only: true, volume: {subpath: mitmproxy-ca-cert.pem}}

  ingress:
    <<: *guard
    networks: [inside]
    volumes:
      - ./ingress.yaml:/etc/npamp-guard/guard.yaml:ro
      - ./WARD.md:/etc/npamp-guard/WARD.md:ro
      - ./ingress.pem:/run/secrets/guard/identity.pem:ro
      - ingress-state:/var/lib/npamp-guard

  egress:
    <<: *guard
    networks: [inside, outside]
    volumes:
      - ./egress.yaml:/etc/npamp-guard/guard.yaml:ro
      - ./WARD.md:/etc/npamp-guard/WARD.md:ro
      - ./egress.pem:/run/secrets/guard/identity.pem:ro
      - egress-state:/var/lib/npamp-guard

  collector:
    image: otel/opentelemetry-collector
    networks: [inside]
    volumes:
      - ./collector.yaml:/etc/otelcol/config.yaml:ro

networks:
  inside: {internal: true}
  outside: {}

volumes:
  ingress-state: {}
  egress-state: {}
