description: Llama 4 Scout's chunked attention around its chunk (8K), and past 4K, 64K and 256K
model: llama-4-scout
tokens: [4K+1, 8K-1, 8K, 8K+1, 64K+1, 256K+1]
cpu:
  tokens: [8K+1]
  layers: 1
  engine: {tensor_parallel: 8}
