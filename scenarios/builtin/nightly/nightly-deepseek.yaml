description: DeepSeek V3's latent attention, just past 4K, 64K and 256K
model: deepseek-v3
tokens: [4K+1, 64K+1, 256K+1]
# One rank of eight, as it is served. All 128 heads need 68 GiB of queries and output at 256K.
engine: {tensor_parallel: 8}
cpu:
  tokens: [4K+1]
  engine: {tensor_parallel: 64}
