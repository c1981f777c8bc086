description: Prefills in one batch with three decoding requests
model: gemma-4-31b
tokens: [17, 4K+1, 64K+1]
engine:
  token_budget: 2K
  neighbours:
    - {tokens: 1}
    - {tokens: 77}
    - {tokens: 1K-8}
cpu:
  model: tiny
  tokens: [17, 4K+1]
