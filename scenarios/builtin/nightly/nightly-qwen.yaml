description: Qwen3.5 27B's recurrent state blocks, just past 4K, 64K and 256K
model: qwen3.5-27b
tokens: [4K+1, 64K+1, 256K+1]
cpu:
  tokens: [4K+1]
  engine: {tensor_parallel: 4}
