- id: tensorlike-check
  name: tensorlike check
  description: Finds shape bugs by calling annotated functions on tiny tensors. It runs your code.
  entry: tensorlike check
  # It imports your code, so it needs your own environment, with tensorlike installed in it.
  language: system
  types: [python]
  files: \.py$  # a script without that ending cannot be imported
  require_serial: true
