receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}   # MAF's default
      http: {endpoint: "0.0.0.0:4318"}
exporters:
  debug: {}   # prints what arrives; put your backend here
service:
  pipelines:
    traces: {receivers: [otlp], exporters: [debug]}
    metrics: {receivers: [otlp], exporters: [debug]}
    logs: {receivers: [otlp], exporters: [debug]}
