description: Around the edges of a page (16), a tile (128), the window (1K) and a chunk (2K, 8K)
model: gemma-4-31b
tokens: [1, 15, 16, 17, 127, 128, 129, 1K-1, 1K, 1K+1, 2K-1, 2K, 2K+1, 16K-1, 16K, 16K+1]
engine: {decode_tokens: 20}
cpu:
  model: tiny
  tokens: [1, 15, 16, 17, 127, 128, 129, 1K-1, 1K, 1K+1, 2K-1, 2K, 2K+1]
