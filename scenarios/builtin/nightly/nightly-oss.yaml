description: gpt-oss 20B around 4K and 64K, and past 256K
model: gpt-oss-20b
tokens: [4K-1, 4K, 4K+1, 64K-1, 64K, 64K+1, 256K+1]
cpu:
  tokens: [4K+1]
  engine: {tensor_parallel: 8}
