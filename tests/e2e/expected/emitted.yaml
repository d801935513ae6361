version: 1
name: terminal-bench
datasets:
  terminal-bench:
    registry: terminal-bench@2.0
agents:
  claude-code:
    use: claude-code
sandboxes:
  docker:
    use: docker
    concurrency: 4
steps:
  claude-code:
    eval:
      dataset: terminal-bench
      agent: claude-code
      model: anthropic/m
      sandbox: docker
