description: Every mode, just past 4K, 64K and 256K tokens
model: gemma-4-31b
tokens: [4K+1, 64K+1, 256K+1]
cpu:
  model: tiny
  tokens: [4K+1, 64K+1]
