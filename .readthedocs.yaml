version: 2

build:
  os: ubuntu-24.04
  tools:
    python: "3.11"
  jobs:
    install:
      - python -m pip install --constraint constraints.txt ".[docs]"

sphinx:
  configuration: docs/conf.py
  fail_on_warning: true
