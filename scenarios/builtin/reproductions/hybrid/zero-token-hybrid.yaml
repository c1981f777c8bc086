description: Alignment to a hybrid model's 784-token blocks rounds the last chunk down to no tokens
fault: zero-token-chunk
model: qwen3.5-27b
tokens: [3920, 4K+1]
modes: [single]
engine:
  token_budget: 2K
cpu:
  engine: {tensor_parallel: 4}
