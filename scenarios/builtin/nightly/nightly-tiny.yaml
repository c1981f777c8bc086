description: The smallest heads, just past 4K, 64K and 256K
model: tiny
tokens: [4K+1, 64K+1, 256K+1]
cpu:
  tokens: [4K-1, 4K, 4K+1, 16K+1]
