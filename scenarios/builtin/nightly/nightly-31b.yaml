description: Gemma 4 31B below, at and above 4K, 64K and 256K
model: gemma-4-31b
tokens: [4K-1, 4K, 4K+1, 64K-1, 64K, 64K+1, 256K-1, 256K, 256K+1]
cpu:
  tokens: [4K+1]
  engine: {tensor_parallel: 16}
