description: Gemma 4 26B-A4B around 4K and 64K, and past 256K
model: gemma-4-26b-a4b
tokens: [4K-1, 4K, 4K+1, 64K-1, 64K, 64K+1, 256K+1]
cpu:
  tokens: [4K+1]
  engine: {tensor_parallel: 8}
