description: Prefill rows are sliced from row 0, although decode rows come first
fault: mixed-batch
model: gemma-4-31b
tokens: [4K+1]
modes: [chunked]
engine:
  neighbours:
    - {tokens: 300}
    - {tokens: 77}
cpu:
  model: tiny
