# The app's image, which the scripted servers use too.
FROM npamp-guard
USER 0
COPY constraints.txt /tmp
RUN pip install --no-cache-dir -c /tmp/constraints.txt agent-framework-core agent-framework-openai mcp requests tenacity
USER 1000
HEALTHCHECK NONE
ENTRYPOINT ["python"]
