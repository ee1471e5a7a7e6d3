receivers:
  otlp: {protocols: {http: {endpoint: "0.0.0.0:4318"}}}
exporters:
  debug: {}   # prints what arrives; put your backend here
service:
  pipelines:
    traces: {receivers: [otlp], exporters: [debug]}
    metrics: {receivers: [otlp], exporters: [debug]}
