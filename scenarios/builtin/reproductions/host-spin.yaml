description: A host loop never steps past a recycled block
fault: host-spin
model: gemma-4-31b
tokens: [4K+1]
modes: [chunked]
cpu:
  model: tiny
