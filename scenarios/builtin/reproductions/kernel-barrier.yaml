description: A tile of a global layer waits forever once one pass exceeds 4,096 tokens
fault: kernel-barrier
model: gemma-4-31b
tokens: [4K+1]
modes: [incremental, single]
cpu:
  model: tiny
