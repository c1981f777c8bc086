description: Alignment rounds the last chunk down to no tokens
fault: zero-token-chunk
model: gemma-4-31b
tokens: [4K, 4K+1]
modes: [chunked]
engine:
  token_budget: 2048
cpu:
  model: tiny
