# yaml-language-server: $schema=../schemas/pipeline.schema.json
version: 1
name: quickstart

vars:
  attempts: 2
  bar: 0.5 # try `--var bar=0.9`: the gate fails, and no trial runs again

datasets:
  basics:
    path: ../tasks
    # These need git or Python. The others need only bash and the base utilities.
    exclude: [repair-git-history, fix-interval-merge, serve-status-page]

agents:
  example:
    command: bash /agent/run.sh
    files: example-agent

steps:
  sweep:
    matrix:
      agent: [oracle, nop, example]
    eval:
      dataset: basics
      sandbox: auto
      attempts: "{{ vars.attempts }}"

  tasks-are-solvable:
    gate: {of: sweep, where: {agent: oracle}, threshold: {min: 1}}

  tasks-need-work:
    gate: {of: sweep, where: {agent: nop}, threshold: {max: 0}}

  quality:
    gate:
      of: sweep
      where: {agent: example}
      threshold: {min: "{{ vars.bar }}"}
