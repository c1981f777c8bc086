description: Many short steps, so that the host matters as much as the kernels
model: gemma-4-e4b
tokens: [48K]
modes: [incremental]
engine:
  increment: 256
cpu:
  model: tiny
  tokens: [8K]
