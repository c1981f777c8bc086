description: EmbeddingGemma 2 around its window, its intended length, 4K, 64K and 256K
model: embeddinggemma-2
tokens: [512, 513, 514, 4K-1, 4K, 4K+1, 8K, 8K+1, 64K-1, 64K, 64K+1, 256K+1]
modes: [single]
cpu:
  tokens: [512, 513, 514]
  engine: {tensor_parallel: 2}
